"""Between hosts, gradients travel during the backward pass, whatever the ranks do in it."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from overlap import LAYERS, UNITS, expecting_overlap
from roundel.torch.voting import vote
from tests.python.torch.support import (
    RANKS,
    assert_equal,
    assert_trains_like_one_process,
    batch,
    distribute,
    loss_of,
    network,
    on_ranks,
    take_steps,
)


@pytest.fixture
def job(two_hosts):
    return two_hosts


def branches(count):
    return nn.ModuleList(network(seed) for seed in range(count))


def failing(inputs):
    """The inputs, such that a backward pass raises when it has done all that follows them."""

    def fail(_):
        raise ZeroDivisionError

    inputs = inputs.requires_grad_() * 1
    inputs.register_hook(fail)
    return inputs


@pytest.mark.parametrize("style", ["plain", "accumulated", "checkpointed", "after a join"])
@on_ranks
def test_buckets_are_reduced_before_the_pass_ends(style):
    first, *others = model = nn.Sequential(*(nn.Linear(UNITS, UNITS) for _ in range(LAYERS)))
    passes = 2 if style == "accumulated" else 1
    optimizer = distribute(SGD(model.parameters(), 0.1), model, backward_passes_per_step=passes)

    def step(before_first_layer=lambda: None):
        optimizer.zero_grad()
        for index in range(passes):
            values = first(torch.ones(1, UNITS))
            if index == passes - 1:
                values.register_hook(lambda _: before_first_layer())
            for layer in others:
                checkpointed = style == "checkpointed"
                values = (
                    checkpoint(layer, values, use_reentrant=True) if checkpointed else layer(values)
                )
            values.sum().backward()
        optimizer.step()

    if style == "after a join":
        if hvd.rank() == 0:
            step()
        hvd.join()
    step()
    with expecting_overlap(LAYERS - 1) as probe:
        step(probe)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("seed", range(3))
@on_ranks
def test_ranks_take_random_layers_in_random_orders(op, seed):
    """Some twice, some within reentrant checkpoints, and sometimes none."""

    def loss(model, step, rank):
        choices = random.Random(f"{seed} {step} {rank}")
        layers = choices.sample(list(model), choices.choice([0, 3, 4, 4, 4]))
        values = batch(step, [rank]).requires_grad_()
        for layer in layers + layers[: choices.random() < 0.3]:
            reentrant = choices.random() < 0.2
            values = checkpoint(layer, values, use_reentrant=True) if reentrant else layer(values)
        return values.square().mean()

    def train(ranks, wrap):
        model = branches(4)
        optimizer = wrap(SGD(model.parameters(), 0.1, momentum=0.5), model, op=op)
        for step in range(12):
            optimizer.zero_grad(set_to_none=seed > 0)
            total = sum(loss(model, step, rank) for rank in ranks)
            (total / (1 if op == hvd.Sum else len(ranks))).backward()
            optimizer.step()
        return model

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("then", ["tries again", "steps", "joins"])
@on_ranks
def test_a_pass_raises_on_one_rank_with_buckets_in_flight(then):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 0.1), model)
        take_steps(model, optimizer, ranks, range(2))
        if ranks == (0,):
            optimizer.zero_grad()
            with contextlib.suppress(ZeroDivisionError):
                model[2](failing(batch(9, ranks, (5,)))).sum().backward()
            assert model[2].weight.grad is not None
        optimizer.zero_grad()
        active = [rank for rank in ranks if rank == 1 or then == "tries again"]
        if active:
            (loss_of(model, 2, active) * len(active) / len(ranks)).backward()
        if active or then == "steps":
            optimizer.step()
        if ranks != RANKS and then == "joins":
            hvd.broadcast_parameters(model.state_dict(), hvd.join())
        return take_steps(model, optimizer, ranks, range(3, 6))

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("through_data", [False, True])
@on_ranks
def test_a_later_hook_changes_a_gradient_before_it_travels(through_data):
    def clamp(parameter):
        (parameter.grad.data if through_data else parameter.grad).clamp_(max=1)

    weights = [nn.Parameter(torch.zeros(1)) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(SGD(weights, 0.1))
    for weight in weights:
        weight.register_post_accumulate_grad_hook(clamp)
    for _ in range(3):
        optimizer.zero_grad()
        (sum(weights) * (-1, 5)[hvd.rank()]).backward()
        assert [weight.grad.item() for weight in weights] == [0, 0, 0]
        optimizer.step()


@pytest.mark.parametrize("in_place", [False, True])
@on_ranks
def test_a_gradient_changes_after_its_bucket_has_left(in_place):
    def clamp(_):
        if in_place:
            last.grad.clamp_(max=1)
        else:
            last.grad.data = last.grad.clamp(max=1)

    first, last = weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(SGD(weights, 0.1))
    for _ in range(3):
        optimizer.zero_grad()
        hidden = first * 1
        hidden.register_hook(clamp)
        ((hidden + last) * (-1, 5)[hvd.rank()]).backward()
        assert [first.grad.item(), last.grad.item()] == [2, 0]
        optimizer.step()


@pytest.mark.parametrize(
    "way", ["data", "numpy", "view", "kept from the hook", "kept from a step", "after the pass"]
)
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("loss_class", [torch.Tensor, type("Loss", (torch.Tensor,), {})])
@on_ranks
def test_a_write_through_data_is_never_lost(way, passes, loss_class):
    def train(ranks, wrap):
        model = network()
        weight, kept = model[2].weight, []
        optimizer = wrap(SGD(model.parameters(), 0.1), model, backward_passes_per_step=passes)
        if way == "kept from the hook":
            weight.register_post_accumulate_grad_hook(lambda _: kept.append(weight.grad.data))

        def mask(_):
            if way == "kept from the hook":
                kept.pop()[0] = 0
            elif way == "kept from a step" and kept:
                kept[0][0] = 0
            elif way == "numpy":
                weight.grad.numpy()[0] = 0
            elif way == "view":
                weight.grad[0].data.zero_()
            elif way == "data":
                weight.grad.data[0] = 0

        for step in range(4 * passes):
            inputs = batch(step, ranks).requires_grad_()
            hidden = model[0](inputs)
            hidden.register_hook(mask)
            if way == "after the pass":
                hidden.register_hook(lambda _: kept.append(weight.grad))
            model[1:](hidden).square().mean().as_subclass(loss_class).backward()
            if (step + 1) % passes == 0:
                if way == "after the pass":
                    kept.pop().data[0] = 0
                optimizer.step()
                optimizer.zero_grad(set_to_none=way != "kept from a step")
                kept[:] = [weight.grad.data] if way == "kept from a step" else []
        return model

    assert_trains_like_one_process(train)


@on_ranks
def test_a_vote_fits_in_an_announcement_among_any_number_of_ranks():
    votes, _ = vote(hvd.global_process_set, [], {})
    assert len(votes) <= 64


@on_ranks
def test_gradients_that_outlast_a_step_keep_their_memory():
    model = network()
    optimizer = distribute(SGD(model.parameters(), 0), model)
    take_steps(model, optimizer, [hvd.rank()], range(1))
    kept = [each.grad.view(-1) for each in model.parameters()]
    optimizer.zero_grad(set_to_none=False)
    loss_of(model, 1, [hvd.rank()]).backward()
    assert_equal(kept, [each.grad.view(-1) for each in model.parameters()])
    expected = torch.autograd.grad(loss_of(model, 1, RANKS), list(model.parameters()))
    torch.testing.assert_close(kept, [each.view(-1) for each in expected])

"""Loops that take more passes than expected, throw some away, or end in `join`."""

import gc

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

import roundel.torch as hvd
from roundel.errors import MismatchError, UsageError
from tests.python.torch.support import (
    RANKS,
    assert_trains_like_one_process,
    distribute,
    joined_loss,
    loss_of,
    needs_cpu_scaler,
    network,
    on_ranks,
    take_steps,
)


@pytest.fixture(params=["one_host", "two_hosts"])
def job(request):
    return request.getfixturevalue(request.param)


def backward(model, step, ranks, active=RANKS, op=hvd.Average):
    (joined_loss(model, step, ranks, active) * (len(ranks) if op == hvd.Sum else 1)).backward()


def sharpness_aware_step(model, optimizer, run_passes, clear):
    run_passes()
    reached = [each for each in model.parameters() if each.grad is not None]
    norm = sum(each.grad.square().sum() for each in reached) ** 0.5
    nudges = [0.5 * each.grad / (norm + 1e-12) for each in reached]
    starts = [each.data.clone() for each in reached]
    for parameter, nudge in zip(reached, nudges, strict=True):
        parameter.data += nudge
    clear()
    run_passes()
    for parameter, start in zip(reached, starts, strict=True):
        parameter.data = start
    optimizer.step()
    clear()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("passes", [1, 2])
@on_ranks
def test_sharpness_aware_steps(op, passes):
    for clearer, set_to_none in [(0, True), (0, False), (1, True), (1, False)]:

        def train(ranks, wrap, clearer=clearer, set_to_none=set_to_none):
            model = network()
            optimizer = SGD(model.parameters(), 0.1, momentum=0.5)
            optimizer = wrap(optimizer, model, backward_passes_per_step=passes, op=op)
            for step, active in enumerate([RANKS, RANKS, (1,), RANKS]):
                sharpness_aware_step(
                    model,
                    optimizer,
                    lambda step=step, active=active: [
                        backward(model, 9 * step + i, ranks, active, op) for i in range(passes)
                    ],
                    lambda: (model, optimizer)[clearer].zero_grad(set_to_none),
                )
            return model

        assert_trains_like_one_process(train)


@on_ranks
def test_a_nudge_by_left_over_gradients_is_refused():
    model = network()
    optimizer = distribute(SGD(model.parameters(), 0.1), model, backward_passes_per_step=2)
    with pytest.raises(UsageError, match=r"a parameter was to be changed.*synchronize\(\)"):
        sharpness_aware_step(model, optimizer, lambda: backward(model, 0, [hvd.rank()]), None)


def train_in_epochs(ranks, model, n_batches, on_batch, after_epoch=lambda: None):
    """Rank r has `n_batches[r]` in each epoch. `on_batch` gets a number and the ranks with one."""
    for epoch in range(3):
        counts = n_batches[:: -1 if epoch == 1 else 1]
        for number in range(max(counts[rank] for rank in ranks)):
            on_batch(100 * epoch + number, [rank for rank in RANKS if number < counts[rank]])
        if ranks != RANKS:
            hvd.join()
        after_epoch()
    return model


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("n_batches", [(7, 7), (7, 3), (4, 6), (5, 4), (1, 2)], ids=str)
@on_ranks
def test_micro_batches_are_carried_across_epochs(op, n_batches):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 0.05), model, backward_passes_per_step=3, op=op)

        def on_batch(number, active):
            backward(model, number, ranks, active, op)
            if ranks != RANKS:
                hvd.allreduce(torch.ones(1))
            if number % 100 % 3 == 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()

        train_in_epochs(ranks, model, n_batches, on_batch)
        optimizer.step()
        return model

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@on_ranks
def test_two_passes_over_one_parameter_beside_a_joined_rank(op):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 0.1), model, op=op)

        def on_batch(number, active):
            optimizer.zero_grad()
            backward(model, number, ranks, active, op)
            backward(model, 50 + number, ranks, active, op)
            optimizer.step()

        return train_in_epochs(ranks, model, (1, 3), on_batch)

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("passes", [1, 2])
@on_ranks
def test_unwanted_gradients_of_a_joined_rank_stay_out_of_the_steps(passes):
    def train(ranks, wrap):
        models = nn.Sequential(network(0), network(1))
        first, second = (
            wrap(Adam(each.parameters(), 0.1), each, backward_passes_per_step=passes)
            for each in models
        )

        def on_batch(number, active):
            for optimizer, model in [(second, models[1]), (first, models)]:
                optimizer.zero_grad()
                backward(model, number, ranks, active)
                optimizer.step()

        return train_in_epochs(ranks, models, (1, 3), on_batch)

    assert_trains_like_one_process(train)


def schedules(optimizer):
    warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
    decay = lr_scheduler.CosineAnnealingLR(optimizer, 20)
    return [
        lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [4]),
        lr_scheduler.StepLR(optimizer, 2, 0.9),
        lr_scheduler.StepLR(optimizer, 3, 0.8),
    ]


@pytest.mark.parametrize("n_batches", [(2, 3), (0, 3)], ids=str)
@pytest.mark.parametrize("scaled", [False, pytest.param(True, marks=needs_cpu_scaler)])
@on_ranks
def test_join_levels_parameters_state_schedulers_and_the_scaler(n_batches, scaled):
    def train(ranks, wrap):
        model = network(dtype=torch.float32)
        parameters = list(model.parameters())[:: -1 if ranks == (1,) else 1]
        original = Adam(parameters, 0.1, eps=1e-3)
        schedulers = schedules(original)
        optimizer = wrap(original, model)
        scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2) if scaled else None

        def on_batch(number, active):
            optimizer.zero_grad()
            loss = joined_loss(model, number, ranks, active)
            if scaled:
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            else:
                loss.backward()
                optimizer.step()
            for scheduler in schedulers:
                scheduler.step()

        def check():
            state = {name: optimizer.state[each] for name, each in model.named_parameters()}
            hvd.check_replicas({"model": model.state_dict(), "state": state})

        return train_in_epochs(ranks, model, n_batches, on_batch, check)

    assert_trains_like_one_process(train, 1e-5)


@on_ranks
def test_join_levels_the_parameters_of_adasum():
    model = network()
    optimizer = distribute(Adam(model.parameters(), 0.1), model, op=hvd.Adasum)
    take_steps(model, optimizer, [hvd.rank()], range(1 + 2 * hvd.rank()))
    trained = loss_of(model, 0, RANKS).item()
    hvd.join()
    hvd.check_replicas(model)
    assert hvd.broadcast_object(trained, 1) == loss_of(model, 0, RANKS).item()


@pytest.mark.parametrize(("micro_batches", "clips"), [(1, False), (1, True), (2, False)])
@on_ranks
def test_a_pass_that_one_rank_clears_is_refused(micro_batches, clips):
    for clearer in 0, 1:
        model, ranks = network(), [hvd.rank()]
        optimizer = distribute(SGD(model.parameters(), 0.1), model)
        take_steps(model, optimizer, ranks)
        if hvd.rank() == 0:
            model(torch.ones(4, dtype=torch.float64, requires_grad=True)).sum().backward()
        (model, optimizer)[clearer].zero_grad()
        for step in range(micro_batches):
            backward(model, step, ranks)
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        culprit = ["this", "another"][hvd.rank()]
        with pytest.raises(MismatchError, match=f"{culprit} rank has cleared.*autograd.grad"):
            optimizer.step()
        hvd.check_replicas(take_steps(model, optimizer, ranks))


@on_ranks
def test_passes_that_all_clear_may_have_missed_a_rank():
    """A generator's pass reaches the critic, except on a rank that has no batch for it."""

    def train(ranks, wrap):
        both = nn.Sequential(network(0), network(1))
        optimizers = [wrap(SGD(each.parameters(), 0.1), each) for each in both]
        for step, active in enumerate([RANKS, (1,), (0,), RANKS]):
            both.zero_grad()
            backward(both[1], step, ranks)
            optimizers[1].step()
            both.zero_grad()
            backward(both, step, ranks, active)
            optimizers[0].step()
        return both

    assert_trains_like_one_process(train)


@on_ranks
def test_an_optimizer_whose_wrapper_was_dropped_does_not_train_alone():
    model = network()
    plain = SGD(model.parameters(), 0.1)
    distribute(plain, model)
    gc.collect()
    lr_scheduler.StepLR(plain, 1)
    with pytest.raises(UsageError, match=r"optimizer = hvd\.DistributedOptimizer"):
        plain.step()

    def train(ranks, wrap):
        """One that has been used may be dropped, and the plain one then goes on by itself."""
        model = network()
        plain = SGD(model.parameters(), 0.1)
        take_steps(model, wrap(plain, model), ranks)
        gc.collect()
        return take_steps(model, plain, RANKS)

    assert_trains_like_one_process(train)

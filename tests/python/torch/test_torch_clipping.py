"""What a script does to its gradients before a step is done to those of the joined batch."""

import io
import math
import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD

import roundel.torch as hvd
from roundel.errors import MismatchError, UsageError
from tests.python.torch.support import (
    RANKS,
    assert_equal,
    assert_trains_like_one_process,
    batch,
    distribute,
    joined_loss,
    loss_of,
    network,
    on_ranks,
)

LIMIT = 0.02


@pytest.fixture(params=["one_host", "two_hosts"])
def job(request):
    return request.getfixturevalue(request.param)


def gradients_of(parameters):
    return [each.grad for each in parameters if each.grad is not None]


def by_norm(parameters):
    assert nn.utils.clip_grad_norm_(iter(parameters), max_norm=LIMIT) > LIMIT


def by_largest(parameters):
    nn.utils.clip_grad_norm_(parameters, LIMIT, "inf", error_if_nonfinite=True, foreach=True)


def each_by_its_norm(parameters):
    for parameter in parameters:
        nn.utils.clip_grad_norm_(parameter, LIMIT)


def by_value(parameters):
    nn.utils.clip_grad_value_(parameters, LIMIT)


def in_two_calls(parameters):
    if not hasattr(nn.utils, "get_total_norm"):
        return by_norm(parameters)
    total = nn.utils.get_total_norm(gradients_of(parameters))
    return nn.utils.clip_grads_with_norm_(parameters, LIMIT, total)


def clamp_data(parameters):
    for gradient in gradients_of(parameters):
        gradient.data.clamp_(-LIMIT, LIMIT)


def clamp_into(parameters):
    for gradient in gradients_of(parameters):
        torch.clamp(gradient, -LIMIT, LIMIT, out=gradient)


def divide_and_mask(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad /= 3
            parameter.grad.view(-1)[0] = 0


def divide_into_new_tensors(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad / 3


def norm_of(parameters):
    return math.sqrt(sum(each.data.norm().item() ** 2 for each in gradients_of(parameters)))


def scale_by_hand(parameters):
    if (norm := norm_of(parameters)) > LIMIT:
        for gradient in gradients_of(parameters):
            gradient.data.mul_(LIMIT / norm)


def replace_by_hand(parameters):
    norm = norm_of(parameters)
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad * (LIMIT / (norm + 1e-6))


def assign_data_by_hand(parameters):
    for gradient in gradients_of(parameters):
        gradient.data = (gradient.data * 1).clamp(-LIMIT, LIMIT)


PYTORCHS = [by_norm, by_largest, each_by_its_norm, by_value, in_two_calls]
ELEMENTWISE = [clamp_data, clamp_into, divide_and_mask, divide_into_new_tensors]
MEASURING = [scale_by_hand, replace_by_hand, assign_data_by_hand]

# Passes per step, and for each step the ranks that have a batch in each of its passes.
BOTH, FIRST, SECOND = RANKS, (0,), (1,)
LOOPS = {
    "whole steps": (2, [[BOTH] * 2] * 3),
    "carried over": (2, [[BOTH] * 3, [BOTH] * 2, [BOTH] * 5]),
    "empty losses": (1, [[BOTH], [FIRST], [SECOND], [SECOND] * 2, [BOTH]]),
    "left over": (3, [[BOTH] * 3, [BOTH] * 2, [BOTH]]),
    "left over on one rank": (3, [[FIRST] * 2, [BOTH] * 3, [SECOND]]),
    "unequal counts": (2, [[BOTH, FIRST], [SECOND, BOTH, SECOND], [BOTH] * 3 + [FIRST]]),
}


def trainer(loop, clip, op=hvd.Average, held=slice(None), set_to_none=True):
    passes, steps = LOOPS[loop]

    def train(ranks, wrap):
        model = network()
        optimizer = SGD(model[held].parameters(), 1.0)
        optimizer = wrap(optimizer, model, backward_passes_per_step=passes, op=op)
        for step, micro_batches in enumerate(steps):
            for part, active in enumerate(micro_batches):
                loss = joined_loss(model, 10 * step + part, ranks, active)
                (loss * (len(ranks) if op == hvd.Sum else 1)).backward()
            clip(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad(set_to_none=set_to_none)
        return model

    return train


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("loop", LOOPS)
@on_ranks
def test_pytorchs_clips_are_right(loop, op):
    for clip in PYTORCHS:
        for set_to_none in (True, False):
            assert_trains_like_one_process(trainer(loop, clip, op, set_to_none=set_to_none))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("loop", [each for each in LOOPS if each != "unequal counts"])
@on_ranks
def test_writes_by_hand_are_right(loop, op):
    for clip in ELEMENTWISE + ([] if "left over" in loop else MEASURING):
        for set_to_none in (True, False):
            assert_trains_like_one_process(trainer(loop, clip, op, set_to_none=set_to_none))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("clip", MEASURING)
@on_ranks
def test_a_clip_by_a_measure_of_left_over_gradients_is_refused(clip, op):
    with pytest.raises((UsageError, MismatchError), match=r"optimizer\.synchronize\(\)"):
        trainer("left over", clip, op)((hvd.rank(),), distribute)


@on_ranks
def test_that_is_refused_also_where_no_other_rank_holds_the_result():
    model = network()
    optimizer = distribute(SGD(model.parameters(), 1.0), model, backward_passes_per_step=2)
    if hvd.rank() == 0:
        loss_of(model, 0, [0]).backward()
        with pytest.raises(UsageError, match=r"optimizer\.synchronize\(\)"):
            scale_by_hand(list(model.parameters()))
    hvd.join()
    del optimizer


@pytest.mark.parametrize("clip", MEASURING)
@pytest.mark.parametrize("skips", [True, False])
@on_ranks
def test_the_remedy_works(clip, skips):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 1.0), model, backward_passes_per_step=2)
        loss_of(model, 0, ranks).backward()
        if ranks != RANKS:
            optimizer.synchronize()
        clip(list(model.parameters()))
        skipping = ranks != RANKS and skips
        with optimizer.skip_synchronize() if skipping else warnings.catch_warnings(record=True):
            optimizer.step()
        return model

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("loop", ["whole steps", "left over", "empty losses"])
@on_ranks
def test_a_norm_takes_in_parameters_that_the_optimizer_does_not_hold(loop, op):
    """Nothing clears their gradients, which therefore add up over the steps."""
    for clip in PYTORCHS:
        assert_trains_like_one_process(trainer(loop, clip, op, held=slice(2, None)))


@pytest.mark.parametrize("clip", [scale_by_hand, replace_by_hand])
@on_ranks
def test_a_norm_by_hand_of_those_is_refused(clip):
    with pytest.raises(MismatchError, match=r"'2\.bias'.*rank 0 and rank 1.*does not hold"):
        trainer("whole steps", clip, held=slice(2, None))((hvd.rank(),), distribute)


@on_ranks
def test_a_clip_on_one_rank_alone_is_refused():
    with pytest.raises(MismatchError, match="on every rank"):
        trainer("left over", by_norm if hvd.rank() else len)((hvd.rank(),), distribute)


@on_ranks
def test_a_rank_without_a_batch_may_skip_the_clip_too():
    def clip(parameters):
        if gradients_of(parameters):
            by_norm(parameters)

    for loop in ("empty losses", "left over on one rank"):
        assert_trains_like_one_process(trainer(loop, clip))


@pytest.mark.parametrize("clip", [by_norm, clamp_data])
@on_ranks
def test_one_clip_over_two_optimizers(clip):
    def train(ranks, wrap):
        model = network()
        optimizers = [
            wrap(SGD(layer.parameters(), 1.0), model, backward_passes_per_step=passes)
            for passes, layer in enumerate(model[::2], 1)
        ]
        for step, active in enumerate([BOTH, FIRST, BOTH]):
            model.zero_grad()
            joined_loss(model, step, ranks, active).backward()
            clip(list(model.parameters()))
            for optimizer in optimizers:
                optimizer.step()
        return model

    assert_trains_like_one_process(train)


@on_ranks
def test_one_rank_reads_gradients_between_micro_batches():
    def train(ranks, wrap):
        model = network()
        parameters = list(model.parameters())
        optimizer = wrap(SGD(parameters, 1.0), model, backward_passes_per_step=3)
        for step in range(5):
            loss_of(model, step, ranks).backward()
            if hvd.rank() == 0:
                norm = nn.utils.clip_grad_norm_(parameters, math.inf)
                assert norm.item() == pytest.approx(norm_of(parameters))
                file = io.BytesIO()
                torch.save([model[0].bias.grad, model[0].bias.grad.clone()], file)
                assert_equal(torch.load(io.BytesIO(file.getvalue())), [model[0].bias.grad] * 2)
            hvd.barrier()
            if step in (2, 4):
                divide_and_mask(parameters)
                optimizer.step()
                assert {type(each) for each in gradients_of(parameters)} == {torch.Tensor}
                model.zero_grad(set_to_none=False)
        return model

    assert_trains_like_one_process(train)


@on_ranks
def test_a_write_to_left_over_sparse_gradients_is_not_lost():
    def train(ranks, wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 4, sparse=True), network()).double()
        optimizer = wrap(SGD(model.parameters(), 1.0), model, backward_passes_per_step=2)
        model(torch.tensor(ranks)).square().mean().backward()
        for gradient in gradients_of(model.parameters())[::-1]:
            gradient.mul_(0.25)
        optimizer.step()
        return model

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("clip", [by_norm, clamp_data])
@on_ranks
def test_a_compiled_step_with_left_over_micro_batches(clip):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 1.0), model, backward_passes_per_step=3)

        def step(batches):
            for inputs in batches:
                model(inputs).square().mean().backward()
            clip(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()

        torch.compiler.reset()
        compiled = step if ranks == RANKS else torch.compile(step, backend="eager")
        for number in range(2):
            compiled([batch(number, ranks), batch(5 + number, ranks)])
        return model

    assert_trains_like_one_process(train)

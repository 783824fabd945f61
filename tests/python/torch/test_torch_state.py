"""Broadcasts of models and optimizers, the optimizer's checks, and SyncBatchNorm."""

import copy
import io
import weakref

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW

import roundel.torch as hvd
from tests.python.torch.support import (
    RANKS,
    assert_equal,
    distribute,
    loss_of,
    network,
    noise,
    on_ranks,
    take_steps,
)


@pytest.mark.parametrize(
    "listing",
    [
        lambda model: model.state_dict(),
        lambda model: list(model.parameters()),
        lambda model: list(model.named_parameters())[:: (1, -1)[hvd.rank()]],
    ],
    ids=["dict", "tensors", "pairs"],
)
@on_ranks
def test_broadcast_parameters(listing):
    model = network(hvd.rank())
    hvd.broadcast_parameters(listing(model), root_rank=1)
    assert_equal(model.state_dict(), network(1).state_dict())


@on_ranks
def test_broadcast_parameters_refuses_other_things():
    with pytest.raises(ValueError, match="generator"):
        hvd.broadcast_parameters(network().parameters(), 0)
    with pytest.raises(ValueError, match="'epoch' of params is a int"):
        hvd.broadcast_parameters({"epoch": 3}, 0)


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "NAdam", "Adagrad", "RMSprop", "Rprop", "ASGD"])
@pytest.mark.parametrize("trained", [0, 1], ids=["root has state", "root has none"])
@on_ranks
def test_broadcast_optimizer_state_takes_no_step(kind, trained):
    def prepare(rank):
        model = network()
        options = {"SGD": {"momentum": 0.5 + rank / 4, "weight_decay": 0.5}}.get(kind, {})
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.1 + rank, **options)
        take_steps(model, optimizer, [rank], range(2 * (rank == trained)))
        return model, optimizer

    model, optimizer = prepare(hvd.rank())
    optimizer = distribute(optimizer, model)
    hvd.broadcast_optimizer_state(optimizer, 0, model)
    assert_equal(model.state_dict(), prepare(hvd.rank())[0].state_dict())
    actual, expected = optimizer.state_dict(), prepare(0)[1].state_dict()
    assert actual["param_groups"] == expected["param_groups"]
    assert_equal(actual["state"], expected["state"])
    hvd.check_replicas(optimizer)


@on_ranks
def test_broadcast_optimizer_state_refuses():
    with pytest.raises(ValueError, match="LBFGS"):
        hvd.broadcast_optimizer_state(LBFGS(network().parameters()), 0)
    with pytest.raises((hvd.HorovodInternalError, ValueError)[hvd.rank()], match="differ"):
        hvd.broadcast_optimizer_state(SGD(network()[2 * hvd.rank()].parameters(), 0.1), 0)


@on_ranks
def test_a_run_resumed_from_rank_0_equals_the_unbroken_one():
    def start(seed):
        model = network(seed)
        return model, distribute(AdamW(model.parameters(), 0.1 + seed), model)

    model, optimizer = start(0)
    take_steps(model, optimizer, [hvd.rank()], range(3))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    unbroken = take_steps(model, optimizer, [hvd.rank()], range(3, 6))

    model, optimizer = start(1 + hvd.rank())
    if hvd.rank() == 0:
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    take_steps(model, optimizer, [hvd.rank()], range(3, 6))
    assert_equal(model.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks
def test_check_replicas_names_the_first_difference(dtype):
    model = network(dtype=dtype)
    hvd.check_replicas(model.named_parameters())
    model[0].bias.data[-1] += hvd.rank()
    model[2].bias.data[-1] += hvd.rank()
    for replica in (model, model.state_dict()):
        with pytest.raises(hvd.HorovodInternalError, match=r"'0\.bias'"):
            hvd.check_replicas(replica)


@on_ranks
def test_optimizer_arguments_are_checked():
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    named, weight = list(model.named_parameters()), model[0].weight
    for message, options in [
        ("tuples", {"named_parameters": model.parameters()}),
        ("unique", {"named_parameters": named + named[:1]}),
        ("lacks", {"named_parameters": named[1:]}),
        ("positive", {"backward_passes_per_step": 0}),
        ("op != Average", {"gradient_predivide_factor": 2.0, "op": hvd.Sum}),
        ("positive and finite", {"gradient_predivide_factor": 0.0}),
        ("positive and finite", {"gradient_predivide_factor": float("inf")}),
        ("op must be", {"op": 9}),
        ("compression", {"compression": None}),
        ("positive", {"groups": 0}),
        ("tensors", {"groups": [["0.weight"]]}),
        ("more than once", {"groups": [[weight], [weight]]}),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(optimizer, **options)
    with pytest.warns((DeprecationWarning, UserWarning)) as caught:
        wrapped = hvd.DistributedOptimizer(optimizer, num_groups=2)
    assert ["no effect" in str(each.message) for each in caught] == [False, True][: 2 - hvd.rank()]
    assert wrapped is not optimizer
    with pytest.raises(ValueError, match="already distributed"):
        hvd.DistributedOptimizer(wrapped)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(wrapped)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@on_ranks
def test_a_step_after_synchronize_warns_and_counts_each_gradient_once(op):
    weight = nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1.0), op=op)
    (weight.sum() * (1, 3)[hvd.rank()]).backward()
    optimizer.synchronize()
    optimizer.synchronize()
    weight.grad[0] += (1, -1)[hvd.rank()]
    with pytest.warns(UserWarning, match="skip_synchronize"):
        optimizer.step()
    assert weight.tolist() == [-4 if op == hvd.Sum else -2] * 2


@on_ranks
def test_a_step_refuses_a_gradient_that_has_been_in_a_product_twice():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1.0), op=hvd.Product)
    for _ in range(2):
        (weight * (2, 3)[hvd.rank()]).backward()
    with pytest.raises(AssertionError, match=r"more than backward_passes_per_step.*It is 1"):
        optimizer.step()

    optimizer.zero_grad()
    optimizer.set_backward_passes_per_step(2)
    for _ in range(3):
        (weight * (2, 3)[hvd.rank()]).backward()
    optimizer.step()
    assert weight.item() == -6 * 9


@on_ranks
def test_a_dropped_optimizer_leaves_the_model_alone():
    model, expected = network(), network()
    optimizer = distribute(SGD(model.parameters(), 0.1), model)
    saved = io.BytesIO()
    torch.save(model, saved)
    alive = weakref.ref(optimizer)
    del optimizer
    assert alive() is None
    for each in (model, expected):
        loss_of(each, 0, [hvd.rank()]).backward()
    assert_equal(model[0].bias.grad, expected[0].bias.grad)


@pytest.mark.parametrize("sizes", [(3, 5), (1, 1), (0, 4)], ids=str)
@pytest.mark.parametrize(
    ("reference", "shape", "options"),
    [
        (nn.BatchNorm1d, (3,), {}),
        (nn.BatchNorm1d, (3, 2), {"momentum": None, "affine": False}),
        (nn.BatchNorm2d, (3, 4, 2), {"eps": 0.1, "momentum": 0.5}),
        (nn.BatchNorm3d, (3, 2, 2, 2), {"track_running_stats": False}),
    ],
)
@on_ranks
def test_sync_batch_norm_equals_batch_norm_on_the_joined_batch(sizes, reference, shape, options):
    layer, expected = hvd.SyncBatchNorm(3, **options).double(), reference(3, **options).double()
    for seed, parameter in enumerate(expected.parameters()):
        parameter.data = noise(3, seed=seed)
    layer.load_state_dict(expected.state_dict())

    def share(tensor):
        return tensor.detach().split(sizes)[hvd.rank()]

    for step, training in enumerate([True, True, False]):
        joined = (noise(sum(sizes), *shape, seed=step) + 100).requires_grad_()
        incoming = noise(*joined.shape, seed=step + 9)
        own = share(joined).requires_grad_()
        output = layer.train(training)(own).relu_()
        whole = expected.train(training)(joined).relu_()
        output.backward(share(incoming))
        whole.backward(incoming)
        torch.testing.assert_close(output, share(whole))
        torch.testing.assert_close(own.grad, share(joined.grad))
        torch.testing.assert_close(layer.state_dict(), expected.state_dict())
        for mine, theirs in zip(layer.parameters(), expected.parameters(), strict=True):
            torch.testing.assert_close(hvd.allreduce(mine.grad, op=hvd.Sum), theirs.grad)
    hvd.check_replicas(layer)


@on_ranks
def test_sync_batch_norm_in_bfloat16_and_beside_a_joined_rank():
    layer = hvd.SyncBatchNorm(3)
    batches = [noise(3 + 2 * rank, 3, seed=rank, dtype=torch.bfloat16) for rank in RANKS]
    expected = nn.BatchNorm1d(3)(torch.cat(batches).float()).split([3, 5])[hvd.rank()]
    torch.testing.assert_close(layer(batches[hvd.rank()]), expected.bfloat16())
    if hvd.rank() == 0:
        alone = batches[0].float().requires_grad_()
        output = layer(alone)
        output.sum().backward()
        torch.testing.assert_close(output, nn.BatchNorm1d(3)(alone))
    hvd.join()
    for shape in [(3,), (2, 4), (hvd.rank(), 3)]:
        with pytest.raises(ValueError, match="channel"):
            layer(torch.ones(shape))

"""A sharded optimizer trains as the plain one does in one process."""

import copy
import functools

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from harness import Job
from roundel.errors import MismatchError
from tests.python.torch.conftest import ENV
from tests.python.torch.sharded_training import (
    OPTIMIZERS,
    assert_close,
    assert_same_training,
    assert_trains_like_one_process,
    everybody,
    make,
    network,
    one_of_each,
    plain,
    shard,
    started,
)
from tests.python.torch.support import (
    assert_equal,
    joined_loss,
    loss_of,
    needs_cpu_scaler,
    noise,
    on_ranks,
    take_steps,
)


@pytest.fixture(scope="module")
def three_ranks():
    with Job(ranks=3, env=ENV, timeout=90, framework="torch") as started:
        yield started


@pytest.fixture(params=["one_host", "two_hosts", "three_ranks"])
def any_job(request):
    return request.getfixturevalue(request.param)


def test_every_rule_equals_pytorchs(any_job):
    def body():
        for kind in OPTIMIZERS:
            assert_same_training(started(kind, shard, 5), started(kind, plain, 5))
        double = functools.partial(started, "AdamW", dtype=torch.float64)
        assert_same_training(double(shard), double(plain))

    any_job.run(body)


def test_a_rank_keeps_its_share_of_the_state(three_ranks):
    def body():
        parameters = [nn.Parameter(noise(size, seed=size).float()) for size in range(7, 9000, 97)]
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(parameters), sharded=True)
        sum(each.sum() for each in parameters).backward()
        optimizer.step()
        kept = sum(each["exp_avg"].untyped_storage().nbytes() for each in optimizer.state.values())
        return kept // 4, sum(each.numel() for each in parameters)

    kept, whole = zip(*three_ranks.run(body), strict=True)
    assert sum(kept) == whole[0]
    assert max(kept) <= whole[0] / 3 + 1024


@pytest.mark.parametrize("kind", ["momentum", "AdamW"])
@on_ranks
def test_bfloat16_weights_follow_a_float32_master(kind):
    """Each step is too small to change a bfloat16 number."""

    def train(dtype, ranks, wrap):
        model = nn.ParameterList([torch.ones(3000, dtype=dtype)])
        optimizer = wrap(make(kind, model.parameters()), model)
        optimizer.param_groups[0].update(lr=2e-4)
        for step in range(40):
            if step == 20:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer.zero_grad()
            slope = sum((torch.arange(3000) % 5 + rank) / len(ranks) for rank in ranks)
            (model[0] * slope.to(dtype)).sum().backward()
            optimizer.step()
        return model[0].detach(), optimizer.state_dict()["state"][0]

    weights, state = train(torch.bfloat16, [hvd.rank()], shard)
    expected, _ = train(torch.float32, everybody(), plain)
    assert_close(state["master_weights"], expected)
    assert_equal(weights, state["master_weights"].bfloat16())
    assert (weights < 1).all()


@one_of_each
@on_ranks
def test_groups_schedulers_and_parameters_that_come_late(kind):
    def train(ranks, wrap):
        model = network()
        model[2].weight.requires_grad_(False)
        groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[2].parameters()}]
        optimizer = wrap(make(kind, groups), model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for step in range(6):
            if step == 2:
                model[2].weight.requires_grad_(True)
            model.zero_grad()
            take_steps(model, optimizer, ranks, [step])
            if step < 3:
                scheduler.step()
            elif step == 3:
                optimizer.add_param_group({"params": model[4].parameters(), "weight_decay": 0.2})
        return model, optimizer

    assert_trains_like_one_process(train)


@one_of_each
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@on_ranks
def test_accumulation_with_passes_left_over(kind, op):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(make(kind, model.parameters()), model, backward_passes_per_step=3, op=op)
        for step, passes in enumerate([3, 2, 3, 4]):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for each in range(passes):
                weight = len(ranks) if op == hvd.Sum else 1
                (weight * loss_of(model, (step, each), ranks)).backward()
            optimizer.step()
        return model, optimizer

    assert_trains_like_one_process(train)


@one_of_each
@on_ranks
def test_parameters_that_some_or_all_ranks_leave_unused(kind):
    def loss(model, step, ranks):
        used = [model[(step + rank) % 3 if step % 2 else 0] for rank in ranks]
        return sum(each.sin().mean() * 100 for each in used) / len(ranks)

    def train(ranks, wrap):
        model = nn.ParameterList(noise(2500, seed=seed).float() for seed in range(4))
        optimizer = wrap(make(kind, model.parameters()), model)
        return take_steps(model, optimizer, ranks, range(6), loss), optimizer

    assert_trains_like_one_process(train)


@one_of_each
@on_ranks
def test_channels_last_scalars_and_empty_parameters(kind):
    def loss(model, step, ranks):
        images = torch.cat([noise(2, 16, 5, 5, seed=(step, rank)) for rank in ranks]).float()
        return (model(images) * model.gain).square().mean() + model.nothing.sum()

    def train(ranks, wrap):
        torch.manual_seed(0)
        model = nn.Conv2d(16, 24, 3).to(memory_format=torch.channels_last)
        model.gain, model.nothing = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.zeros(0))
        optimizer = wrap(make(kind, model.parameters()), model)
        return take_steps(model, optimizer, ranks, loss=loss), optimizer

    assert_trains_like_one_process(train)


def by_hand(model):
    norm = torch.stack([each.grad.norm() for each in model.parameters()]).norm()
    for each in model.parameters():
        each.grad.data.mul_(0.1 / norm.item())
    return norm


def by_a_new_tensor(model):
    for each in model.parameters():
        each.grad = each.grad.clamp(-0.01, 0.01)
    return model[0].bias.grad.clone()


USES = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "by hand": by_hand,
    "by a new tensor": by_a_new_tensor,
    "read": lambda model: torch.tensor(model[2].weight.grad.numpy().max()),
}


@pytest.mark.parametrize("use", USES)
@one_of_each
@on_ranks
def test_gradients_before_the_step_are_the_reduced_ones(kind, use):
    def train(ranks, wrap):
        model, seen = network(), []
        optimizer = wrap(make(kind, model.parameters()), model)
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, step, ranks).backward()
            if step != 1:
                seen.append(USES[use](model))
            optimizer.step()
        return (model, optimizer), seen

    actual, expected = train([hvd.rank()], shard), train(everybody(), plain)
    assert_same_training(actual[0], expected[0])
    assert_close(actual[1], expected[1])


@on_ranks
def test_a_read_on_one_rank_alone_is_right():
    def train(ranks, wrap):
        model, seen = network(), []
        optimizer = wrap(make("AdamW", model.parameters()), model)
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, step, ranks).backward()
            if hvd.rank() == 0:
                seen.append(model[2].weight.grad.norm())
            optimizer.step()
        return (model, optimizer), seen

    actual, expected = train([hvd.rank()], shard), train(everybody(), plain)
    assert_same_training(actual[0], expected[0])
    assert_close(actual[1], expected[1])


@pytest.mark.parametrize("kept", ["from the start", "from the first step", "past the step"])
@on_ranks
def test_views_that_the_script_keeps_show_reduced_gradients(kept):
    def train(ranks, wrap):
        model, seen = network(), []
        weight = model[2].weight
        optimizer = wrap(make("AdamW", model.parameters()), model)
        if kept == "from the start":
            view = torch.zeros(weight.numel())
            weight.grad = view.view_as(weight)
        for step in range(3):
            optimizer.zero_grad(set_to_none=kept == "past the step")
            loss_of(model, step, ranks).backward()
            if kept == "past the step" or (kept == "from the first step" and step == 0):
                view = weight.grad.view(-1)
            if kept != "past the step":
                view.clamp_(-0.001, 0.001)
            optimizer.step()
            seen.append(view.clone())
        return (model, optimizer), seen

    actual, expected = train([hvd.rank()], shard), train(everybody(), plain)
    assert_same_training(actual[0], expected[0])
    assert_close(actual[1], expected[1])


@on_ranks
def test_synchronize_and_skip_as_in_horovod():
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(make("AdamW", model.parameters()), model)
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, step, ranks).backward()
            if wrap is plain:
                by_hand(model), optimizer.step()
                continue
            optimizer.synchronize()
            by_hand(model)
            with optimizer.skip_synchronize():
                optimizer.step()
        return model, optimizer

    assert_trains_like_one_process(train)


@needs_cpu_scaler
@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "PyTorch's fused Adam"])
@on_ranks
def test_a_scaler_skips_a_step_that_overflows_on_one_rank(kind):
    def train(ranks, wrap):
        model, scaler = network(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = wrap(make(kind, model.parameters()), model)
        for step in range(5):
            optimizer.zero_grad()
            factor = float("inf") if step == 1 and 1 in ranks else 1.0
            scaler.scale(loss_of(model, step, ranks) * factor).backward()
            if step == 3:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 65536
        return model, optimizer

    assert_trains_like_one_process(train)


@on_ranks
def test_compressed_gradients():
    compressing = functools.partial(shard, compression=hvd.Compression.fp16)
    actual, expected = started("momentum", compressing)[0], started("momentum", plain)[0]
    hvd.check_replicas(actual)
    assert_close(actual.state_dict(), expected.state_dict(), 2e-4)


@one_of_each
@pytest.mark.parametrize("n_batches", [(2, 4, 3), (4, 1, 1), (0, 0, 2), (2, 2, 2)], ids=str)
def test_ranks_that_join_hand_over_their_shards(three_ranks, kind, n_batches):
    def body():
        model, expected = network(), network()
        optimizer = shard(make(kind, model.parameters()), model)
        reference = make(kind, expected.parameters())
        for epoch in range(3):
            steps = [(epoch, step) for step in range(n_batches[hvd.rank()])]
            take_steps(model, optimizer, [hvd.rank()], steps)
            hvd.join()
            for step in range(max(n_batches)):
                active = [rank for rank in everybody() if step < n_batches[rank]]
                loss = functools.partial(joined_loss, active=active)
                take_steps(expected, reference, everybody(), [(epoch, step)], loss)
            assert_same_training((model, optimizer), (expected, reference))
        assert optimizer.state[model[2].weight]["exp_avg"].numel() <= 2048

    three_ranks.run(body)


def test_a_process_set_resumes_from_another_number_of_ranks(three_ranks):
    def body():
        pair = hvd.add_process_set([0, 2])
        for kind in "momentum", "AdamW", "Adagrad":
            (model, optimizer), (expected, reference) = started(kind, shard), started(kind, plain)
            saved = optimizer.state_dict()
            model = copy.deepcopy(model)
            resumed = shard(make(kind, model.parameters()), model, process_set=pair)
            if pair.included():
                resumed.load_state_dict(saved)
                take_steps(model, resumed, [hvd.rank()], range(3, 6))
                take_steps(expected, reference, pair.ranks, range(3, 6))
                assert_close(model.state_dict(), expected.state_dict())
                assert_close(resumed.state_dict(), reference.state_dict())
        hvd.remove_process_set(pair)

    three_ranks.run(body)


@one_of_each
@pytest.mark.parametrize(("saver", "loader"), [(shard, plain), (plain, shard)], ids=["out", "in"])
@on_ranks
def test_state_moves_to_and_from_the_plain_optimizer(kind, saver, loader):
    model, optimizer = started(kind, saver)
    resumed = network(seed=1)
    resumed.load_state_dict(model.state_dict())
    loading = loader(make(kind, resumed.parameters()), resumed)
    loading.load_state_dict(optimizer.state_dict())
    take_steps(resumed, loading, everybody() if loader is plain else [hvd.rank()], range(3, 6))
    assert_same_training((resumed, loading), started(kind, plain, 6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@on_ranks
def test_steps_are_counted_in_the_type_that_the_state_has(dtype):
    model, optimizer = started("AdamW", shard)
    for state in optimizer.state.values():
        state["step"] = state["step"].to(dtype)
    take_steps(model, optimizer, [hvd.rank()], range(3, 6))
    counts = {(each["step"].dtype, each["step"].item()) for each in optimizer.state.values()}
    assert counts == {(dtype, 6)}
    assert_close(model.state_dict(), started("AdamW", plain, 6)[0].state_dict())


@on_ranks
def test_autograd_learns_that_a_step_has_changed_the_weights():
    model, optimizer = started("AdamW", shard)
    stale = model(torch.ones(1, 4)).sum()
    take_steps(model, optimizer, [hvd.rank()], [3])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("broadcasts", [True, False])
@on_ranks
def test_a_state_that_one_rank_loads_must_be_broadcast(broadcasts):
    model, saver = started("AdamW", plain)
    optimizer = shard(make("AdamW", model.parameters()), model)
    if hvd.rank() == 0:
        optimizer.load_state_dict(saver.state_dict())
    if not broadcasts:
        with pytest.raises(MismatchError, match="loaded different states"):
            take_steps(model, optimizer, [hvd.rank()])
        return
    hvd.broadcast_optimizer_state(optimizer, 0)
    take_steps(model, optimizer, [hvd.rank()], range(3, 5))
    hvd.broadcast_optimizer_state(optimizer, 0)
    take_steps(model, optimizer, [hvd.rank()], [5])
    assert_same_training((model, optimizer), started("AdamW", plain, 6))


@one_of_each
@on_ranks
def test_an_elastic_state_restores_and_syncs_it(kind):
    model, optimizer = started(kind, shard, 2)
    state = hvd.elastic.TorchState(model, optimizer)
    take_steps(model, optimizer, [hvd.rank()], [2])
    state.commit()
    take_steps(model, optimizer, [hvd.rank()], [70, 71])
    state.restore()
    take_steps(model, optimizer, [hvd.rank()], [3])
    state.sync()
    take_steps(model, optimizer, [hvd.rank()], [4])
    assert_same_training((model, optimizer), started(kind, plain, 5))


@one_of_each
@on_ranks
def test_the_wrapped_optimizer_saves_the_whole_state_too(kind):
    model = nn.Linear(64, 64)
    inner = getattr(torch.optim, kind)(model.parameters())
    optimizer = shard(inner, model)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    saved = inner.state_dict()["state"]
    assert saved[0]["exp_avg"].shape == (64, 64)
    assert_equal(saved, optimizer.state_dict()["state"])

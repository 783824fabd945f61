"""A sharded optimizer trains as the plain one does in one process."""

import copy
import functools
import sys

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from harness import Job, launch
from roundel.errors import MismatchError, UsageError
from tests.python.torch.conftest import ENV
from tests.python.torch.support import (
    assert_equal,
    distribute,
    joined_loss,
    loss_of,
    needs_cpu_scaler,
    noise,
    on_ranks,
    take_steps,
)

FUSED = {
    "SGD": ("SGD", {"lr": 0.05}),
    "momentum": ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "Nesterov": ("SGD", {"lr": 0.002, "momentum": 0.8, "nesterov": True, "maximize": True}),
    "Adam": ("Adam", {"lr": 0.01, "eps": 1e-4, "betas": (0.8, 0.95), "weight_decay": 0.1}),
    "AdamW": ("AdamW", {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.5}),
}
UNFUSED = {
    "AMSGrad": ("Adam", {"lr": 0.01, "eps": 1e-4, "amsgrad": True}),
    "RMSprop": ("RMSprop", {"lr": 0.001, "eps": 1e-3, "momentum": 0.5, "centered": True}),
    "Adagrad": ("Adagrad", {"lr": 0.01, "eps": 1e-3, "initial_accumulator_value": 0.2}),
    "NAdam": ("NAdam", {"lr": 0.01, "eps": 1e-4}),
    "ASGD": ("ASGD", {"lr": 0.05}),
}
OPTIMIZERS = FUSED | UNFUSED
# Older versions have it on CUDA only.
PYTORCHS_FUSED = {"PyTorch's fused Adam": ("Adam", {"lr": 0.01, "eps": 1e-4, "fused": True})}
one_of_each = pytest.mark.parametrize("kind", ["AdamW", "NAdam"])

shard = functools.partial(distribute, sharded=True)


@pytest.fixture(scope="module")
def three_ranks():
    with Job(ranks=3, env=ENV, timeout=90, framework="torch") as started:
        yield started


@pytest.fixture(params=["one_host", "two_hosts", "three_ranks"])
def any_job(request):
    return request.getfixturevalue(request.param)


def network(seed=0, dtype=torch.float32):
    """Its middle weights are cut among the ranks, and the other parameters stay whole."""
    torch.manual_seed(seed)
    layers = nn.Linear(4, 70), nn.Tanh(), nn.Linear(70, 61), nn.Tanh(), nn.Linear(61, 4)
    return nn.Sequential(*layers).to(dtype)


def make(kind, parameters):
    name, options = (OPTIMIZERS | PYTORCHS_FUSED)[kind]
    return getattr(torch.optim, name)(parameters, **options)


def plain(optimizer, model, **options):
    return optimizer


def everybody():
    return tuple(range(hvd.size()))


def started(kind, wrap, steps=3, dtype=torch.float32):
    model = network(dtype=dtype)
    optimizer = wrap(make(kind, model.parameters()), model)
    take_steps(model, optimizer, everybody() if wrap is plain else [hvd.rank()], range(steps))
    return model, optimizer


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_training(actual, expected):
    """Each is a model and its optimizer."""
    hvd.check_replicas(actual[0])
    assert_close(actual[0].state_dict(), expected[0].state_dict())
    states = [
        {number: state for number, state in each[1].state_dict()["state"].items() if has_any(state)}
        for each in (actual, expected)
    ]
    assert_close(*states)


def has_any(state):
    return any(value is not None for value in state.values())


def assert_trains_like_one_process(train):
    """`train(ranks, wrap)` returns a model that has learnt from `ranks`, and its optimizer."""
    assert_same_training(train((hvd.rank(),), shard), train(everybody(), plain))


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
def test_a_read_after_the_step_is_refused():
    model, optimizer = started("AdamW", shard)
    with pytest.raises(UsageError, match="read it before the step"):
        model[0].weight.grad.norm()
    with pytest.raises(UsageError, match="read it before the step"):
        torch.zeros(70, 4).copy_(model[0].weight.grad)
    assert model[0].bias.grad.fill_(0).norm() == 0
    model[2].bias.grad[:] = torch.zeros_like(model[2].bias.grad)
    optimizer.zero_grad(set_to_none=False)
    assert model[0].weight.grad.norm() == 0


KEPT = {"itself": lambda g: g, "data": lambda g: g.data, "view": lambda g: g.view(-1)}


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("clearer", ["model", "optimizer"])
@on_ranks
def test_a_gradient_that_is_kept_past_its_clearing_is_refused(clearer, kept):
    model, optimizer = started("AdamW", shard)
    clear = (model if clearer == "model" else optimizer).zero_grad
    after_step = model[2].weight.grad.clone()
    clear()
    loss_of(model, 0, [hvd.rank()]).backward()
    gradient = KEPT[kept](model[2].weight.grad)
    clear()
    with pytest.raises(UsageError, match=r"keep `\.grad\.clone\(\)` instead"):
        gradient.norm()
    take_steps(model, optimizer, [hvd.rank()], [3])
    for each in gradient, after_step:
        with pytest.raises(UsageError, match=r"keep `\.grad\.clone\(\)` instead"):
            each.norm()


@pytest.mark.parametrize("way", ["copies", "put back"])
@on_ranks
def test_gradients_may_be_set_aside_for_another_pass(way):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(make("AdamW", model.parameters()), model)
        for step in range(3):
            tasks = []
            for task in range(2):
                loss_of(model, (step, task), ranks).backward()
                gradients = (each.grad for each in model.parameters())
                tasks.append([each.clone() if way == "copies" else each for each in gradients])
                optimizer.zero_grad()
            for parameter, a, b in zip(model.parameters(), *tasks, strict=True):
                parameter.grad = a / a.norm() + b / b.norm() if way == "copies" else a
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    assert_trains_like_one_process(train)


@one_of_each
@on_ranks
def test_the_state_is_not_taken_for_whole(kind):
    (model, optimizer), expected = started(kind, shard), started(kind, plain)
    weight = model[2].weight
    for _ in "as a step makes it", "as a load leaves it":
        state = optimizer.state[weight]
        for misuse in (
            lambda values: values.__setitem__([1, 5], 0),
            lambda values: values.sqrt().mean(),
            lambda values: weight.data.lerp_(values, 0.5),
        ):
            with pytest.raises(UsageError, match="holds only this rank's part"):
                misuse(state["exp_avg_sq"])
        state["exp_avg"].mul_(0.5)
        expected[1].state[expected[0][2].weight]["exp_avg"].mul_(0.5)
        optimizer.load_state_dict(optimizer.state_dict())
        take_steps(model, optimizer, [hvd.rank()], [3])
        take_steps(*expected, everybody(), [3])
    assert_same_training((model, optimizer), expected)
    assert list(optimizer.state_dict()["state"]) == list(range(6))

    optimizer.state[weight]["exp_avg"] = torch.zeros_like(weight)
    for use in optimizer.state_dict, lambda: take_steps(model, optimizer, [hvd.rank()]):
        with pytest.raises(UsageError, match=r"'exp_avg' has the shape \[61, 70\]"):
            use()


@one_of_each
@pytest.mark.parametrize("mistake", ["no broadcast", "one row", "through data", "thawed"])
@on_ranks
def test_unequal_replicas_are_not_spliced_into_one(kind, mistake):
    model = network(seed=hvd.rank() if mistake == "no broadcast" else 0)
    weight = model[2].weight
    optimizer = shard(make(kind, model.parameters()), model)
    if mistake == "thawed":
        weight.requires_grad_(False).add_(hvd.rank())
    if mistake != "no broadcast":
        take_steps(model, optimizer, [hvd.rank()], range(5))  # The next has no routine check.
    if mistake == "one row" and hvd.rank() == 1:
        weight.detach()[30] = 0
    elif mistake == "through data":
        weight.data.normal_(generator=torch.Generator().manual_seed(hvd.rank()))
    weight.requires_grad_(True)
    with pytest.raises(MismatchError, match="the replicas differ"):
        take_steps(model, optimizer, [hvd.rank()], [5])


@on_ranks
def test_weights_may_be_changed_alike_on_all_ranks():
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(make("AdamW", model.parameters()), model)
        for step in range(4):
            take_steps(model, optimizer, ranks, [step])
            model[2].weight.detach().clamp_(-0.1, 0.1)
        return model, optimizer

    assert_trains_like_one_process(train)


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


SAVING_ON_ONE_RANK = """
import sys
import torch
import roundel.torch as hvd

hvd.init()
weight = torch.nn.Parameter(torch.ones(5000))
optimizer = hvd.DistributedOptimizer(torch.optim.Adam([weight]), sharded=True)
for epoch in range(int(sys.argv[1])):
    weight.sum().backward()
    optimizer.step()
    if hvd.rank() == 0:
        print("saved", optimizer.state_dict())
"""


@pytest.mark.parametrize("epochs", [1, 2], ids=["the others leave", "the others train on"])
def test_a_state_dict_on_one_rank_is_an_error(tmp_path, epochs):
    script = tmp_path / "script.py"
    script.write_text(SAVING_ON_ONE_RANK)
    result = launch(2, sys.executable, script, str(epochs), timeout=90)
    assert result.returncode != 0
    assert "saved" not in result.stdout
    assert "state_dict() of a sharded optimizer, which every rank must call" in result.stderr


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


@one_of_each
@pytest.mark.parametrize("mistake", ["share memory", "cleared", "numbers of parameters"])
@on_ranks
def test_what_would_train_the_shards_differently_is_refused(kind, mistake):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    optimizer = shard(getattr(torch.optim, kind)(model.parameters()), model)
    model(torch.ones(16)).sum().backward()
    if mistake == "share memory":
        model[1].weight.data = model[0].weight.data
        with pytest.raises(UsageError, match=r"'0\.weight' and '1\.weight' share memory"):
            optimizer.step()
        return
    optimizer.step()
    optimizer.zero_grad()
    model(torch.ones(16)).sum().backward()
    if hvd.rank() == 0 and mistake == "cleared":
        optimizer.state.clear()
    elif hvd.rank() == 0:
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(MismatchError, match=mistake):
        optimizer.step()


@on_ranks
def test_different_learning_rates_are_refused():
    model, optimizer = started("AdamW", shard)
    optimizer.param_groups[0]["lr"] *= 1 + hvd.rank()
    with pytest.raises(MismatchError, match="such as the learning rate"):
        take_steps(model, optimizer, [hvd.rank()])


@on_ranks
def test_different_memory_formats_are_refused():
    model = network()
    if hvd.rank() == 1:
        model[2].weight.data = model[2].weight.data.T.contiguous().T
    with pytest.raises(MismatchError, match="same memory format"):
        take_steps(model, shard(make("SGD", model.parameters()), model), [hvd.rank()])


class ByNorm(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad / parameter.grad.norm()


@on_ranks
def test_what_is_not_element_wise_is_refused_by_name():
    model = network()
    others = (getattr(torch.optim, name, ByNorm) for name in ("LBFGS", "Adafactor", "Muon"))
    for kind in ByNorm, *others:
        with pytest.raises(UsageError, match=f"{kind.__name__} cannot be sharded"):
            hvd.DistributedOptimizer(kind([model[2].weight], lr=0.1), sharded=True)
    with pytest.raises(UsageError, match="op=Average or op=Sum"):
        shard(make("SGD", model.parameters()), model, op=hvd.Adasum)


class Custom(torch.optim.Optimizer):
    """Steps by what `direction(parameter, the number of the step)` returns."""

    def __init__(self, parameters, direction):
        super().__init__(parameters, {"lr": 0.1})
        self.direction = direction

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["step"] = state.get("step", 0) + 1
            parameter.data = parameter.data - 0.1 * self.direction(parameter, state["step"])


@on_ranks
def test_an_optimizer_of_the_scripts_own_may_know_its_parameters():
    def train(ranks, wrap):
        model = network()
        for number, parameter in enumerate(model.parameters()):
            parameter.scale = 1 / (1 + number)
        decaying = {model[2].weight, model[4].bias}

        def direction(parameter, step):
            bounded = torch.min(parameter.grad, torch.full_like(parameter, 0.05))
            return parameter.scale * bounded + (parameter in decaying) * parameter

        optimizer = wrap(Custom(model.parameters(), direction), model)
        return take_steps(model, optimizer, ranks), optimizer

    assert_trains_like_one_process(train)


@pytest.mark.parametrize(
    ("direction", "cause"),
    [
        (lambda p, step: p.grad - (p.grad.mean() if len(p.shape) > 3 else 0), "updates the parts"),
        (lambda p, step: p.grad * (p.norm() if step > 9 else 1), "its step takes the norm"),
        (lambda p, step: p.grad * (2 if p.numel() > 10**6 else 1), "its step takes the numel"),
        (lambda p, step: p.grad * (2 if p.ndim > 6 else 1), "its step takes the ndim"),
    ],
)
@on_ranks
def test_one_that_looks_at_the_whole_only_at_times_is_refused(direction, cause):
    model = network()
    with pytest.raises(UsageError, match=f"Custom cannot be sharded.*{cause}"):
        take_steps(model, shard(Custom(model.parameters(), direction), model), [0], range(10))
    assert model[2].weight.shape == (61, 70)

"""A sharded optimizer refuses what it would train wrongly, and allows what only looks like it."""

import sys

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from harness import launch
from roundel.errors import MismatchError, UsageError
from tests.python.torch.sharded_training import (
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
    loss_of,
    on_ranks,
    take_steps,
)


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

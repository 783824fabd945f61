import pytest
import torch
from torch import nn

import roundel.torch as hvd
from harness import Job
from roundel.torch import embedding
from tests.python.engine.replicas.loops import expect_drift, on_ranks, switch_off, train


@pytest.fixture(scope="module")
def job():
    with Job(3, env={"OMP_NUM_THREADS": "1"}, framework="torch") as ranks:
        yield ranks


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def stepper(model, rate=0.05, kind=torch.optim.SGD, **options):
    plain = kind(model.parameters(), rate)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), **options)
    data = torch.Generator().manual_seed(hvd.rank())
    passes = options.get("backward_passes_per_step", 1)

    def step(index):
        x = torch.randn(6, 4, generator=data).to(next(model.parameters()).dtype)
        (model(x) - x[:, :1]).abs().square().mean().backward()
        if (index + 1) % passes == 0:
            optimizer.step()
            optimizer.zero_grad()

    return step


@pytest.mark.parametrize("options", [{}, {"op": hvd.Adasum}, {"backward_passes_per_step": 8}])
@on_ranks
def test_a_forgotten_broadcast(options):
    expect_drift(stepper(network(hvd.rank()), **options), "on ranks 1, 2", "rank 0's")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@on_ranks
def test_a_learning_rate_of_its_own(dtype):
    expect_drift(stepper(network().to(dtype), 0.1 if hvd.rank() == 2 else 0.05), "on rank 2 ")


@on_ranks
def test_one_row_of_a_large_table():
    torch.manual_seed(0)
    table = nn.Embedding(200_000, 16, sparse=True)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(table.parameters(), 0.1), table.named_parameters()
    )

    def step(index):
        if index == 50 and hvd.rank() == 1:
            table.weight.data[123_456] += 0.001
        table(torch.tensor([index + hvd.rank()])).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    expect_drift(step, "'weight' on rank 1", "elements 1975296 to 1976319", since=50)


@on_ranks
def test_one_small_parameter_among_many_in_one_of_two_optimizers():
    models = [nn.Sequential(network(), *(nn.PReLU() for _ in range(120))) for _ in range(2)]
    steps = list(map(stepper, models))

    def step(index):
        if index == 40 and hvd.rank() == 2:
            models[1][77].weight.data += 0.001
        for each in steps:
            each(index)

    expect_drift(step, "'77.weight' on rank 2", "1 of 126", since=40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@on_ranks
def test_a_late_broadcast_statistics_compression_and_last_bits_are_spared(dtype):
    model = network(hvd.rank()).to(dtype)
    own = torch.full([3], float(hvd.rank()))
    model.register_parameter("statistic", nn.Parameter(own.to(dtype), requires_grad=False))
    plain_step = stepper(model, compression=hvd.Compression.fp16)

    def step(index):
        plain_step(index)
        if index == 0:
            hvd.broadcast_parameters(list(model[0:].named_parameters()), 0)
        if hvd.rank() == 1 and (dtype == torch.float32 or index == 5):
            for each in model.parameters():
                each.data.copy_(each.nextafter(torch.full_like(each, 9)))

    train(step, 150)
    assert len(set(hvd.allgather(model[1].running_mean[:1].float()).tolist())) > 1


@on_ranks
def test_a_layout_in_memory_is_no_difference():
    model = network()
    if hvd.rank() == 1:
        model[0].weight.data = model[0].weight.data.t().contiguous().t()
    train(stepper(model), 25)


@on_ranks
def test_shards_are_spared():
    torch.manual_seed(0)
    tables = embedding.DistributedEmbedding(
        [embedding.Embedding(10, 4, combiner="sum") for _ in range(3)]
    )
    model = nn.ModuleList([tables, nn.Linear(12, 1)])
    optimizer = embedding.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.05))
    embedding.broadcast_variables(model.state_dict())

    def step(index):
        ids = torch.tensor([[index % 10], [hvd.rank()]])
        model[1](torch.cat(tables([ids] * 3), 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    train(step, 25)


@on_ranks
def test_each_process_set_is_checked_by_itself():
    pair = hvd.add_process_set([0, 2])
    model = network(seed=int(pair.included()))
    step = stepper(model, process_set=pair)
    train(step, 25)
    if pair.included():
        model[3].bias.data += hvd.rank()
        expect_drift(step, "'3.bias' on rank 2", process_set=pair)


@on_ranks
def test_ranks_that_join_are_spared():
    model = nn.Linear(4, 1)
    hvd.broadcast_parameters(model.state_dict(), 0)
    step = stepper(model)
    for epoch in range(3):
        train(step, 3 if hvd.rank() == epoch else 25)
        hvd.broadcast_parameters(model.state_dict(), hvd.join())


@on_ranks
def test_the_switch():
    switch_off()
    train(stepper(network(hvd.rank())), 25)

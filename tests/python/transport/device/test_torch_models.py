"""Each way of training with PyTorch on a device, against one process on the CPU."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.torch import embedding
from tests.python.transport.device import routes
from tests.python.transport.device.references import ROWS, STEPS, batch_of, check_keras_fit
from tests.python.transport.device.routes import on_routes

on_real_devices = on_routes(*routes.REAL)


def build(seed, normalization=nn.Identity, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), normalization(5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-3)


def train(model, optimizer, device, ranks):
    dtype = next(model.parameters()).dtype
    for step in range(STEPS):
        batch = batch_of(step, ranks)
        inputs, targets = (torch.from_numpy(each).to(device, dtype) for each in batch)
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()


def check_state(state, normalization=nn.Identity):
    expected = build(0, normalization)
    train(expected, adam(expected), "cpu", range(hvd.size()))
    actual = {name: value.cpu() for name, value in state.items()}
    # Adam magnifies float32's rounding of a small gradient.
    limits = {"rtol": 1e-4, "atol": 1e-4} if actual["0.weight"].dtype == torch.float32 else {}
    assert_close(actual, dict(expected.state_dict()), check_dtype=False, **limits)


def train_distributed(gpu, model, **options):
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(adam(model), model.named_parameters(), **options)
    train(model, optimizer, gpu.device, [hvd.rank()])
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    hvd.check_replicas(model)
    hvd.check_replicas(optimizer)
    return model.state_dict()


@on_routes(*routes.EVERY_ROUTE)
def test_distributed_optimizer(gpu, rank):
    check_state(train_distributed(gpu, build(rank).to(gpu.device)))


@on_routes(*routes.EVERY_ROUTE)
def test_sharded_optimizer(gpu, rank):
    check_state(train_distributed(gpu, build(rank).to(gpu.device), sharded=True))


@on_routes(*routes.EVERY_ROUTE)
def test_sync_batch_norm(gpu, rank):
    before = gpu.groups()
    state = train_distributed(gpu, build(rank, hvd.SyncBatchNorm).to(gpu.device))
    assert gpu.route != "double" or gpu.groups() - before >= 7
    check_state(state, nn.BatchNorm1d)


@on_routes(*routes.DIRECT)
def test_a_step_copies_nothing_to_the_host(gpu, rank):
    model = build(0, hvd.SyncBatchNorm).to(gpu.device)
    model[1].momentum = None
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    inputs = torch.from_numpy(batch_of(0, [rank])[0]).to(gpu.device)
    for step in range(8):
        with gpu.counting_downloads() as downloads:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        # The check of replicas reads its sketches after the steps 0, 1, 2, 4, 8, 16, 32 and 47 n.
        assert downloads.bytes == 0 or step < 6


@on_routes(*routes.ON_CUDA)
def test_a_model_whose_layers_run_on_two_streams(gpu, rank):
    class TwoStreams(nn.Sequential):
        def forward(self, inputs):
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                hidden = self[0](inputs)
            # Autograd makes the first layer's gradients on `side` too, and this makes them late.
            hidden.register_hook(gpu.copy_late)
            main.wait_stream(side)
            inputs.record_stream(side)
            hidden.record_stream(main)
            return self[3](self[2](hidden))

    side = torch.cuda.Stream()
    check_state(train_distributed(gpu, TwoStreams(*build(rank)).to(gpu.device)))


@on_real_devices
def test_distributed_data_parallel(gpu, rank):
    dist.init_process_group("roundel")
    model = build(rank).to(gpu.device)
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-5)
    train(wrapped, adam(wrapped), gpu.device, [rank])
    dist.destroy_process_group()
    hvd.check_replicas(model)
    check_state(model.state_dict())


@on_real_devices
def test_fsdp2(gpu, rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("roundel")
    mesh = init_device_mesh(gpu.device.type, (hvd.size(),))
    model = build(0, dtype=torch.float32).to(gpu.device)  # For which FSDP averages by our AVG.
    for module in model[0], model[3], model:
        fully_shard(module, mesh=mesh)
    train(model, adam(model), gpu.device, [rank])
    check_state({name: value.full_tensor() for name, value in model.state_dict().items()})
    dist.destroy_process_group()


@on_routes(*routes.REAL, "double", "double-ipc")
def test_sharded_embeddings(gpu, rank):
    # One table is replicated, one is placed whole or by columns, and one is cut by rows.
    sizes = [3, 20, 200]
    random = np.random.default_rng(0)
    tables = [random.normal(size=(rows, 8)).astype("float32") for rows in sizes]
    ids = [torch.from_numpy(random.integers(rows, size=(hvd.size(), ROWS, 2))) for rows in sizes]

    def descend(look_up, optimizer):
        for _ in range(STEPS):
            optimizer.zero_grad()
            sum(look_up()).tanh().mean().backward()
            optimizer.step()

    layer = embedding.DistributedEmbedding(
        [embedding.Embedding(rows, 8, combiner="sum") for rows in sizes],
        data_parallel_threshold=24,
        row_slice_threshold=1600,
        device=gpu.device,
    )
    layer.set_weights(tables)
    own = [each[rank].to(gpu.device) for each in ids]
    assert {each.device for each in layer(own)} == {gpu.device}
    optimizer = embedding.DistributedOptimizer(torch.optim.SGD(layer.parameters(), 1.0))
    with gpu.counting_downloads() as downloads:
        descend(lambda: layer(own), optimizer)
    # Each step has the check of its ids and the count of a row slice's. The rest are sketches.
    assert downloads.bytes <= STEPS * 200

    whole = [torch.tensor(each, requires_grad=True) for each in tables]
    pairs = list(zip(whole, ids, strict=True))
    descend(lambda: [table[rows].sum(2) for table, rows in pairs], torch.optim.SGD(whole, 1.0))
    for ours, theirs in zip(layer.get_weights(all_ranks=True), whole, strict=True):
        assert_close(torch.from_numpy(ours), theirs.detach())


@on_real_devices
def test_keras_on_pytorch(gpu, rank):
    assert check_keras_fit().device == gpu.device

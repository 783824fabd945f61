"""One suite for every way in which a PyTorch tensor on a device can travel."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from harness import Job, launch
from roundel import _native
from roundel.errors import MismatchError, UsageError

HERE = str(Path(__file__).parent)
ROUTES = ["staged", "double", "double-without-nccl", "cuda"]

HAS_PYTHON_BACKEND = hasattr(torch._C, "_acc")
NO_PYTHON_BACKEND = "this PyTorch cannot define a device in Python"
needs_python_backend = pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason=NO_PYTHON_BACKEND)


def variables(gpu_double, nccl=None):
    return {
        "OMP_NUM_THREADS": "1",
        "ROUNDEL_CUDA_LIBRARY": gpu_double,
        "ROUNDEL_NCCL_LIBRARY": nccl or gpu_double,
    }


@pytest.fixture(scope="module", params=ROUTES)
def route(request):
    env = {"OMP_NUM_THREADS": "1"}
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU, so NCCL is tested against its double only")
    if request.param != "cuda" and not HAS_PYTHON_BACKEND:
        pytest.skip(NO_PYTHON_BACKEND)
    if request.param.startswith("double"):
        nccl = None if request.param == "double" else "/no/libnccl.so.2"
        env = variables(request.getfixturevalue("gpu_double"), nccl)
    with Job(ranks=2, env=env) as job:
        yield request.param, job


class Device:
    """A rank's device."""

    def __init__(self, route):
        self.route = route
        if route == "cuda":
            # With one GPU the ranks share it, and only a set of one rank uses NCCL.
            self.device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
            self.streams = torch.cuda
        else:
            sys.path.append(HERE)
            import fake_torch

            self.fake = fake_torch
            self.device = fake_torch.install(as_cuda=route != "staged")
            self.streams = torch.fake

    def send(self, values, dtype=torch.float32):
        """A tensor that gets its values late, and in the order of the current stream."""
        tensor = torch.as_tensor(values, dtype=dtype)
        if self.route != "cuda":
            return self.fake.send(tensor, self.device)
        source = tensor.to(self.device)
        late = torch.full_like(source, 77)
        torch.cuda._sleep(10_000_000)
        return late.copy_(source)

    def check(self, tensor, values):
        assert tensor.device == self.device
        assert tensor.tolist() == values

    def groups(self):
        return self.fake.double.gpu_double_groups(0) if self.route == "double" else 0


def on_routes(*names):
    def decorate(body):
        def test(route):
            name, job = route
            if name not in names:
                pytest.skip(f"it does not apply to the route {name}")
            job.run(lambda: body(Device(name), hvd.rank()))

        return test

    return decorate


on_every_route = on_routes(*ROUTES)
with_cuda_driver = on_routes("double", "double-without-nccl", "cuda")


@on_every_route
def test_allreduce(gpu, rank):
    before = gpu.groups()
    tensor = gpu.send([1 + rank, 4])
    gpu.check(hvd.allreduce(tensor), [1.5, 4])
    gpu.check(tensor, [1 + rank, 4])
    gpu.check(hvd.allreduce(tensor, op=hvd.Min, prescale_factor=-2, postscale_factor=3), [-12, -24])
    assert hvd.allreduce_(tensor, op=hvd.Product) is tensor
    gpu.check(tensor, [2, 16])
    gpu.check(hvd.allreduce(gpu.send([2049]), compression=hvd.Compression.fp16), [2048])
    gpu.check(hvd.allreduce(gpu.send([257]), compression=hvd.Compression.bf16), [256])
    dtypes = [torch.int64, torch.float16, torch.bfloat16, torch.float64]
    for result in hvd.grouped_allreduce([gpu.send(rank + 1, each) for each in dtypes], op=hvd.Sum):
        gpu.check(result, 3)
    assert gpu.groups() - before == (6 if gpu.route == "double" else 0)


@on_every_route
def test_what_nccl_lacks(gpu, rank):
    gpu.check(hvd.allreduce(gpu.send([100 + rank], torch.int8)), [100])
    gpu.check(hvd.allreduce(gpu.send([rank + 1], torch.int16), op=hvd.Sum), [3])
    gpu.check(hvd.allreduce(gpu.send([[2, 0], [0, 3]][rank]), op=hvd.Adasum), [2, 3])


@on_every_route
def test_other_collectives(gpu, rank):
    gpu.check(hvd.allgather(gpu.send([[rank, 7]] * (rank + 1))), [[0, 7], [1, 7], [1, 7]])
    gpu.check(hvd.allgather(gpu.send([])), [])
    gpu.check(hvd.broadcast(gpu.send([rank == 1], torch.bool), 1), [True])
    rows, received = hvd.alltoall(gpu.send([10 * rank, 1, 2]), splits=[[1, 2], [3, 0]][rank])
    gpu.check(rows, [[0, 10, 1, 2], [1, 2]][rank])
    assert received.tolist() == [[1, 3], [2, 0]][rank]
    gpu.check(hvd.reducescatter(gpu.send([rank, 2, 4])), [[0.5, 2], [4]][rank])


@on_every_route
def test_layouts_and_mixed_groups(gpu, rank):
    transposed = gpu.send([[rank, 2], [4, 6]]).T
    hvd.allreduce_(transposed, op=hvd.Sum)
    gpu.check(transposed, [[1, 8], [4, 12]])
    on_host, on_device = hvd.grouped_allgather([torch.tensor([rank]), gpu.send([rank + 5])])
    assert on_host.is_cpu
    assert on_host.tolist() == [0, 1]
    gpu.check(on_device, [5, 6])
    with pytest.raises(UsageError, match="expanded"):
        hvd.allreduce_(gpu.send([1]).expand(3))


@on_every_route
def test_ranks_must_agree_on_the_device(gpu, rank):
    with pytest.raises(MismatchError, match="rank 0 has the CPU, rank 1 has a GPU"):
        hvd.allreduce(gpu.send([1]) if rank else torch.ones(1))


@with_cuda_driver
def test_handles_follow_the_current_stream(gpu, rank):
    with gpu.streams.stream(gpu.streams.Stream(gpu.device)):
        transposed = gpu.send([[rank, 2], [4, 6]]).T
        handles = [hvd.allgather_async(gpu.send([rank])), hvd.allreduce_async_(transposed)]
    gpu.check(hvd.synchronize(handles[0]), [0, 1])
    gpu.check(hvd.synchronize(handles[1]), [[0.5, 4], [2, 6]])


@on_every_route
def test_process_sets_and_join(gpu, rank):
    alone = hvd.add_process_set([1])
    if rank == 1:
        tensor = gpu.send([2049])
        options = {"compression": hvd.Compression.fp16, "postscale_factor": 2, "process_set": alone}
        gpu.check(hvd.allreduce(tensor, **options), [4096])
        gpu.check(hvd.allgather(tensor, process_set=alone), [2049])
    hvd.remove_process_set(alone)
    hvd.allreduce(gpu.send([1]))
    if rank == 1:
        gpu.check(hvd.allreduce(gpu.send([6])), [3])
    assert hvd.join(gpu.device.index) == 1


@on_every_route
def test_gradients_of_collectives(gpu, rank):
    tensor = gpu.send([1.0] * (rank + 1)).requires_grad_()
    (hvd.allgather(hvd.allreduce(tensor.sum()) * tensor) * gpu.send([1, 2, 3])).sum().backward()
    # The mean is 1.5, and its own gradient is the mean of 1 and 2 + 3.
    gpu.check(tensor.grad, [[1.5 + 3], [3 + 3, 4.5 + 3]][rank])


def train(device, ranks, normalization, distribute):
    torch.manual_seed(ranks[0])
    model = nn.Sequential(nn.Linear(3, 4), normalization(4), nn.Tanh(), nn.Linear(4, 1))
    model = model.double().to(device)
    optimizer = distribute(torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-3), model)
    for step in range(3):
        seeds = [torch.Generator().manual_seed(2 * step + rank) for rank in ranks]
        batch = torch.cat([torch.randn(4, 3, generator=each).double() for each in seeds])
        optimizer.zero_grad()
        model(batch.to(device)).square().mean().backward()
        optimizer.step()
    return model, optimizer


@on_every_route
def test_training(gpu, rank):
    def distribute(optimizer, model):
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        return hvd.DistributedOptimizer(optimizer, model.named_parameters())

    before = gpu.groups()
    model, optimizer = train(gpu.device, [rank], hvd.SyncBatchNorm, distribute)
    assert gpu.route != "double" or gpu.groups() - before >= 7
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    hvd.check_replicas(model)
    hvd.check_replicas(optimizer)
    expected, _ = train("cpu", [0, 1], nn.BatchNorm1d, lambda optimizer, _: optimizer)
    actual = {name: value.cpu() for name, value in model.state_dict().items()}
    torch.testing.assert_close(actual, dict(expected.state_dict()))


@on_routes("double", *["cuda"] * (torch.cuda.device_count() > 1))
def test_the_host_does_not_wait_for_the_gpu(gpu, rank):
    hvd.allreduce(gpu.send([1]))
    tensor = gpu.send([rank])
    stream = gpu.streams.current_stream()
    if gpu.route == "cuda":
        torch.cuda._sleep(4_000_000_000)
    else:
        stream.freeze(True)
    result = hvd.allreduce(hvd.allreduce_(tensor), op=hvd.Sum)
    if gpu.route == "cuda":
        assert not stream.query()
    else:
        stream.freeze(False)
    gpu.check(result, [1])


@with_cuda_driver
def test_the_libraries_are_reported(gpu, rank):
    assert _native.cuda_available()
    assert (_native.nccl_version() == 0) == (gpu.route == "double-without-nccl")


SURVIVOR = """
import os, signal
import torch
import roundel.torch as hvd
import fake_torch

hvd.init()
device = fake_torch.install(as_cuda=True)
tensor = hvd.allreduce_(fake_torch.send(torch.ones(1), device))
assert tensor.tolist() == [1]
if hvd.rank() == 1:
    torch.fake.current_stream().freeze(True)
hvd.allreduce_(tensor, name="doomed")
hvd.barrier()
if hvd.rank() == 1:
    os.kill(os.getpid(), signal.SIGKILL)

tensor.tolist()
try:
    hvd.allreduce_(tensor)
except hvd.HorovodInternalError as error:
    print("The next collective says:", error)
"""


@needs_python_backend
def test_a_gpu_does_not_wait_for_a_rank_that_has_died(gpu_double, tmp_path):
    # Behind a shell that ends well, so that the launcher leaves the survivor to find out by itself.
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", SURVIVOR]
    env = {**variables(gpu_double), "TMPDIR": str(tmp_path)}
    result = launch(2, *command, env=env, cwd=HERE)
    assert "'allreduce.doomed' was aborted on the GPU" in result.stderr
    assert re.search("The next collective says: .*rank 1", result.stdout)


def fit_with_keras():
    gpu = Device("double")
    import keras

    import roundel.keras

    rank = hvd.rank()
    with keras.device(str(gpu.device)):
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(roundel.keras.DistributedOptimizer(keras.optimizers.SGD(0.125)), "mse")
        before = gpu.groups()
        model.train_on_batch(gpu.send([[1 + rank]]), gpu.send([[0]]))
    # The ranks' gradients are 2 and 8.
    gpu.check(layer.kernel.value, [[1 - 0.125 * 5]])
    assert gpu.groups() > before


@needs_python_backend
def test_keras_reduces_through_nccl(gpu_double):
    with Job(ranks=2, env={**variables(gpu_double), "KERAS_BACKEND": "torch"}) as job:
        job.run(fit_with_keras)

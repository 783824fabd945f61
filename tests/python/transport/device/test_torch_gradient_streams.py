"""A reduction waits for the stream of every gradient in it, and the host waits for none."""

import ctypes

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from harness import Job

WEIGHTS, ELEMENTS = 5, 4

pytestmark = pytest.mark.skipif(
    not hasattr(torch._C, "_acc"), reason="this PyTorch cannot define a device in Python"
)


@pytest.fixture(scope="module")
def job(gpu_double):
    env = {
        "OMP_NUM_THREADS": "1",
        "ROUNDEL_CUDA_LIBRARY": gpu_double,
        "ROUNDEL_NCCL_LIBRARY": gpu_double,
        "HOROVOD_FUSION_THRESHOLD": str(2 * ELEMENTS * 4),  # Two gradients fill a bucket.
    }
    with Job(ranks=2, env=env, framework="torch") as started:
        yield started


def reduce_gradients_of_slow_streams(passes_per_step):
    from tests.python.transport.device import fake_torch

    device = fake_torch.install(as_cuda=True)
    weights = [nn.Parameter(torch.zeros(ELEMENTS).to(device)) for _ in range(WEIGHTS)]
    streams = {id(weight): torch.fake.Stream(device) for weight in weights[::2]}
    frozen = []

    def enter_stream(weight):
        """As autograd does for CUDA. The gradient gets its values late."""
        stream = streams.get(id(weight), fake_torch._current[-1])
        fake_torch._current.append(stream)
        if id(weight) in streams:
            # This device's kernels run on the host, so a pass could not outrun a frozen stream.
            if passes_per_step > 1:
                stream.freeze(True)
                frozen.append(stream)
            fake_torch.double.gpu_double_pause(ctypes.c_void_p(stream.cuda_stream), 50)
            stream.write_late(weight.grad.memory, weight.grad.memory)

    for weight in weights:
        weight.register_post_accumulate_grad_hook(enter_stream)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(weights, 0.0), backward_passes_per_step=passes_per_step
    )
    hvd.allreduce(weights[0].detach())  # The first operation on a GPU sets up NCCL.
    handles = []
    for step in range(3):
        optimizer.zero_grad()
        for handle in handles:
            handle.remove()
        handles = [
            weight.register_post_accumulate_grad_hook(lambda _: fake_torch._current.pop() and None)
            for weight in weights
        ]
        sum((weight * (step + 2 * hvd.rank())).sum() for weight in weights).backward()
        optimizer.synchronize()
        while frozen:
            frozen.pop().freeze(False)
        assert [weight.grad.tolist() for weight in weights] == [[step + 1] * ELEMENTS] * WEIGHTS


@pytest.mark.parametrize("passes_per_step", [1, 2], ids=["in the pass", "at the step"])
def test_gradients_of_several_streams(job, passes_per_step):
    job.run(reduce_gradients_of_slow_streams, passes_per_step)

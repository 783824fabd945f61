"""The check of replicas, for weights on a device."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import roundel.torch as hvd
from harness import Job
from roundel._core import sketches
from roundel.torch.replica_watch import ReplicaWatch
from tests.python.engine.replicas.loops import expect_drift, on_ranks, train
from tests.python.transport.device.routes import needs_python_backend


@pytest.fixture(scope="module")
def job():
    with Job(2, env={"OMP_NUM_THREADS": "1"}, framework="torch") as ranks:
        yield ranks


def fake_device():
    from tests.python.transport.device import fake_torch

    return fake_torch, fake_torch.install(as_cuda=False)


def weights_on(*devices):
    """Rank r has them on `devices[r]`, but for one that is in host memory."""
    torch.manual_seed(0)
    values = [torch.randn(700, 9), torch.randn(3), torch.randn(40, 30).half(), torch.randn(())]
    device = devices[hvd.rank()]
    placed = [each if index == 1 else each.to(device) for index, each in enumerate(values)]
    return [each.requires_grad_() for each in placed]


@needs_python_backend
@on_ranks
def test_a_devices_sketches_are_those_of_the_host():
    weights = weights_on("cpu", fake_device()[1])
    watch = ReplicaWatch(hvd.global_process_set)

    def step(index):
        hvd.barrier()
        watch.count_step(weights, {})

    with mock.patch.object(sketches, "_CHUNK", 4096):
        train(step)
        weights[0].detach()[699].add_(0.01 * hvd.rank())
        expect_drift(step, "parameter 0, [700, 9]", "elements 6144 to 6299", "1 of 4")


@needs_python_backend
@on_ranks
def test_the_host_reads_sketches_only_when_they_are_ready():
    fake, device = fake_device()
    weights = weights_on(device, device)
    watch = ReplicaWatch(hvd.global_process_set)
    clock = SimpleNamespace(step=0, download=None)
    run = fake._run

    def run_without_waiting(op, args, kwargs):
        """A copy to the host holds poison until its event has passed."""
        assert "_local_scalar_dense" not in op.name()
        if kwargs.get("device") != torch.device("cpu"):
            return run(op, args, kwargs)
        assert kwargs.get("non_blocking")
        values = run(op, args, kwargs)
        clock.download = torch.full_like(values, 77.0 + hvd.rank()), values
        return clock.download[0]

    class Event:
        def record(self, stream):
            self.download, self.due = clock.download, clock.step + 2 + 5 * hvd.rank()

        def query(self):
            if clock.step >= self.due:
                self.download[0].copy_(self.download[1])
            return clock.step >= self.due

    def step(index):
        clock.step += 1
        hvd.barrier()
        weights[3].detach().add_(1)
        watch.count_step(weights, {id(weights[2]): "half"})

    with (
        mock.patch.object(fake, "_run", run_without_waiting),
        mock.patch.multiple(torch.fake, create=True, Event=Event, current_stream=lambda _: None),
    ):
        train(step)
        weights[2].detach().mul_(1 + hvd.rank())
        expect_drift(step, "'half' on rank 1", "1 of 4")

"""The ways in which a tensor on a device can travel, and a rank's view of its device.

A test that `on_routes` makes runs on doubles in the suite, and on hardware in the GPU kit.
"""

import contextlib
import functools
import importlib.util
import json
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import roundel as hvd
from tests.python.transport.device.carriers import (
    DIRECT,
    ON_CUDA,
    ON_THE_DOUBLE,
    carried_by,
    the_double,
)

WITH_CUDA_DRIVER = (*ON_CUDA, *ON_THE_DOUBLE)
ON_A_DEVICE = (*WITH_CUDA_DRIVER, "other-device")
REAL = ("cpu", *ON_CUDA)
EVERY_ROUTE = ("cpu", *ON_A_DEVICE)

HAS_PYTHON_BACKEND = hasattr(torch._C, "_acc")
NO_PYTHON_BACKEND = "this PyTorch cannot define a device in Python"
needs_python_backend = pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason=NO_PYTHON_BACKEND)


class Setup(NamedTuple):
    framework: str
    route: str
    ranks: int

    def __str__(self):
        return f"{self.framework}-{self.route}-{self.ranks}"

    def variables(self, gpu_double=None):
        """What the ranks need in their environment."""
        variables = {"OMP_NUM_THREADS": "1", "KERAS_BACKEND": self.framework}
        if self.framework == "jax":
            variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            variables["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
        if self.framework == "tensorflow":
            variables |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "NVIDIA_TF32_OVERRIDE": "0"}
        if self.route == "cpu":
            variables |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        elif self.route == "staged":
            variables["ROUNDEL_GPU_TRANSPORT"] = "host"
        elif self.route == "ipc" and self.ranks <= torch.cuda.device_count():
            variables["ROUNDEL_GPU_TRANSPORT"] = "ipc"  # Otherwise it must be the default.
        elif self.route == "nccl":
            variables["NCCL_DEBUG"] = "WARN"  # So that a failure needs no second run to explain it.
            if self.ranks > torch.cuda.device_count():
                variables["ROUNDEL_NCCL_SHARE_GPU"] = "1"
        elif self.route == "double-ipc":
            variables |= on_the_double(gpu_double, has_nccl=False)
            variables |= {"GPU_DOUBLE_ONE_MACHINE": "1", "ROUNDEL_GPU_STAGING_BYTES": "16384"}
        elif self.route in ON_THE_DOUBLE:
            variables |= on_the_double(gpu_double, has_nccl=self.route == "double")
            if self.ranks > 2:
                variables |= {"GPU_DOUBLE_ONE_MACHINE": "1", "ROUNDEL_NCCL_SHARE_GPU": "1"}
        return variables


def on_the_double(gpu_double, has_nccl=True):
    nccl = gpu_double if has_nccl else "/no/libnccl.so.2"
    return {"ROUNDEL_CUDA_LIBRARY": gpu_double, "ROUNDEL_NCCL_LIBRARY": nccl}


def setups(device):
    """For the kit's `--device`, or else for the suite. The default routes come first."""
    frameworks = ["torch", "jax"]
    if importlib.util.find_spec("tensorflow"):
        frameworks.append("tensorflow")
    if device == "cpu":
        return [Setup(each, "cpu", ranks) for each in frameworks for ranks in (2, 1, 4)]
    on_gpu = [Setup(each, route, 2) for route in ("ipc", "nccl") for each in frameworks]
    on_gpu.append(Setup("torch", "staged", 2))
    if device == "cuda":
        alone = [Setup(each, "alone", 1) for each in frameworks]
        return [*on_gpu, *alone, Setup("torch", "ipc", 4), Setup("torch", "nccl", 4)]
    here = [Setup("torch", route, 2) for route in ("other-device", *ON_THE_DOUBLE, "cpu")]
    here += [Setup("torch", "double", 4), Setup("torch", "double-ipc", 4), Setup("jax", "cpu", 2)]
    here += [Setup(each, "double-ipc", 2) for each in frameworks[1:]]
    return here + on_gpu if torch.cuda.device_count() > 0 else here


def applies_to(*routes, ranks=(1, 2, 4), framework="torch"):
    """Marks a test that takes the fixture `setup`."""
    return pytest.mark.applies_to(routes=routes, ranks=ranks, framework=framework)


def on_routes(*routes, **limits):
    """Makes a test that calls `body(gpu, rank)` on every rank."""

    def decorate(body):
        @functools.wraps(body, assigned=["__module__"])
        def on_rank(route):
            gpu = Device(route)
            is_idle = DIRECT.get(route) in getattr(body, "leaves_idle", ())
            with carried_by(route, at_least_once=not is_idle):
                body(gpu, hvd.rank())

        @applies_to(*routes, **limits)
        def test(setup, job):
            job.run(on_rank, setup.route)

        return test

    return decorate


def leaves_idle(*carriers):
    """For a body that gives "ipc" or "nccl" nothing to do."""

    def decorate(body):
        body.leaves_idle = carriers
        return body

    return decorate


class Device:
    """A rank's device."""

    # About 5 ms and 1 s.
    _DELAY_CYCLES = 10_000_000
    _STALL_CYCLES = 2_000_000_000

    def __init__(self, route):
        self.route = route
        self.device, self.streams, self.fake = torch.device("cpu"), torch.cpu, None
        if route in ON_CUDA:
            self.device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
            self.streams = torch.cuda
        elif route != "cpu":
            from tests.python.transport.device import fake_torch

            self.fake = fake_torch
            self.device = fake_torch.install(as_cuda=route in ON_THE_DOUBLE)
            self.streams = torch.fake if route in ON_THE_DOUBLE else torch.cpu

    def new_stream(self):
        """A context in which a stream of its own is the current one."""
        stream = self.streams.Stream(self.device) if self.route in WITH_CUDA_DRIVER else None
        return self.streams.stream(stream)

    def send(self, values, dtype=torch.float32):
        """A tensor that gets its values late, and in the order of the current stream."""
        tensor = torch.as_tensor(values, dtype=dtype)
        if self.fake:
            return self.fake.send(tensor, self.device)
        return self.copy_late(tensor.to(self.device))

    def copy_late(self, tensor):
        """A copy that the current stream makes after a pause."""
        if self.route in ON_THE_DOUBLE:
            return self.fake.copy_late(tensor)
        late = torch.full_like(tensor, 77)
        if self.route in ON_CUDA:
            torch.cuda._sleep(self._DELAY_CYCLES)
        return late.copy_(tensor)

    @contextlib.contextmanager
    def stalled(self):
        """Within this, the current stream starts nothing new."""
        stream = self.streams.current_stream()
        if self.route in ON_CUDA:
            torch.cuda._sleep(self._STALL_CYCLES)
            awake = stream.record_event()
            yield
            assert not awake.query(), "the host has waited for the GPU"
        else:
            stream.freeze(True)
            yield
            stream.freeze(False)

    @contextlib.contextmanager
    def counting_downloads(self):
        """Gives an object whose `bytes` afterwards says how much was copied to the host."""
        downloads = types.SimpleNamespace(bytes=0)
        if self.route in ON_THE_DOUBLE:
            count = the_double().gpu_double_downloaded_bytes
            before = count() + self.fake.downloaded_bytes
            yield downloads
            downloads.bytes = count() + self.fake.downloaded_bytes - before
        elif self.route in DIRECT:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
                yield downloads
                torch.cuda.synchronize()
            with tempfile.NamedTemporaryFile(suffix=".json") as file:
                run.export_chrome_trace(file.name)
                events = json.loads(Path(file.name).read_text())["traceEvents"]
            assert any(each.get("cat") == "kernel" for each in events), "the profiler saw no GPU"
            copies = [each for each in events if "Memcpy DtoH" in each.get("name", "")]
            downloads.bytes = sum(each["args"]["bytes"] for each in copies)
        else:
            yield downloads

    def reuse_free_memory(self, like):
        """Lets the current stream overwrite what the allocator takes to be free."""
        if self.route in ON_CUDA:  # The double's allocator always does.
            _ = [torch.full_like(like, 77) for _ in range(8)]

    def check(self, tensor, values):
        assert tensor.device == self.device
        assert tensor.tolist() == values

    def groups(self):
        return self.fake.double.gpu_double_groups(0) if self.route == "double" else 0

"""What only the double can arrange: a frozen GPU, an old NCCL, a count of allocations."""

import re

import roundel.torch as hvd
from harness import Job, launch, python_with
from tests.python.transport.device.carriers import the_double
from tests.python.transport.device.routes import Device, needs_python_backend, on_the_double

pytestmark = needs_python_backend

SURVIVOR = """
import os, signal
import torch
import roundel.torch as hvd
from tests.python.transport.device import fake_torch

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


def test_a_gpu_does_not_wait_for_a_rank_that_has_died(gpu_double, tmp_path):
    # Behind a shell that ends well, so that the launcher leaves the survivor to find out by itself.
    command = ["sh", "-c", '"$@"; true', "sh", python_with("torch"), "-c", SURVIVOR]
    env = {**on_the_double(gpu_double), "TMPDIR": str(tmp_path)}
    result = launch(2, *command, env=env)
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
    assert the_double().gpu_double_downloaded_bytes() == 0


def test_keras_reduces_through_nccl(gpu_double):
    with Job(
        ranks=2, env={**on_the_double(gpu_double), "KERAS_BACKEND": "torch"}, framework="keras"
    ) as job:
        job.run(fit_with_keras)


TWO_SETS = """
import torch
import roundel.torch as hvd
from tests.python.transport.device.routes import Device

hvd.init()
gpu, pair = Device("double"), hvd.add_process_set([0, 1])
for process_set in (hvd.global_process_set, pair):
    if process_set.included():
        total = hvd.allreduce(gpu.send([1]), op=hvd.Sum, process_set=process_set)
        print("launches", gpu.groups(), "sum", total.tolist())
"""


def run_two_sets(gpu_double, **variables):
    result = launch(
        3, python_with("torch"), "-c", TWO_SETS, env=on_the_double(gpu_double) | variables
    )
    assert result.returncode == 0, result.stderr
    return re.findall(r"\[0\]<stdout>:(.*)", result.stdout), result.stderr


def test_an_old_nccl_serves_one_process_set_and_the_others_stage(gpu_double):
    lines, errors = run_two_sets(gpu_double, GPU_DOUBLE_NCCL_VERSION="22602")
    assert lines == ["launches 1 sum [3.0]", "launches 1 sum [2.0]"]
    assert "NCCL 2.26.2 can serve only one process set; 2.27.0 or later" in errors


def test_processes_that_share_a_gpu_need_no_nccl_and_no_setting(gpu_double):
    lines, errors = run_two_sets(gpu_double, GPU_DOUBLE_ONE_MACHINE="1")
    assert lines == ["launches 0 sum [3.0]", "launches 0 sum [2.0]"]
    assert "host memory" not in errors

"""A rank is killed while the others are in the middle of a transfer."""

import re
import time

import torch

from harness import launch, python_with
from tests.python.transport.device import routes

SECONDS_TO_END = 20
PROGRAM = f"""
import os, signal, sys, threading
import torch
import roundel.torch as hvd
from tests.python.transport.device.routes import Device

hvd.init()
gpu = Device(sys.argv[1])
tensor = torch.ones(int(sys.argv[2]), device=gpu.device)
assert hvd.allreduce_(tensor)[0].item() == 1
hvd.barrier()
signal.alarm({SECONDS_TO_END})
if hvd.rank() == hvd.size() - 1:
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGKILL]).start()
try:
    while True:
        hvd.allreduce_(hvd.allreduce_(tensor))[0].item()
except hvd.HorovodInternalError as error:
    print("It was told:", error)
print("Its device says", gpu.send([2]).sum().item())
"""


def free_bytes():
    return sum(torch.cuda.mem_get_info(each)[0] for each in range(torch.cuda.device_count()))


@routes.applies_to("cpu", "ipc", "nccl", "staged", "double", "double-ipc", ranks=[2, 4])
def test_a_killed_rank_ends_the_others_and_frees_the_gpu(setup, variables, job, tmp_path):
    on_cuda = setup.route in routes.ON_CUDA
    before = job.run(free_bytes)[0] if on_cuda else None
    # Behind a shell that ends well, so that the launcher leaves the others to find out themselves.
    shell = ["sh", "-c", '"$@"; echo "Its status is $?"', "sh"]
    program = [
        python_with("torch"),
        "-c",
        PROGRAM,
        setup.route,
        {"double": 64, "double-ipc": 2**14}.get(setup.route, 2**24),
    ]
    result = launch(setup.ranks, *shell, *program, env=variables | {"TMPDIR": str(tmp_path)})
    for rank in range(setup.ranks - 1):
        lines = re.findall(rf"\[{rank}\]<stdout>:(Its? .*)", result.stdout)
        assert lines[1:] == ["Its device says 2.0", "Its status is 0"], result
        assert re.match(rf"It was told: .*(rank {setup.ranks - 1}|NCCL error)", lines[0])

    if on_cuda:
        # The driver takes a moment. A process that is left holds a context of far more than this.
        deadline = time.monotonic() + 5
        while (held := before - job.run(free_bytes)[0]) > 128 << 20:
            assert time.monotonic() < deadline, f"{held >> 20} MiB of GPU memory are still held"

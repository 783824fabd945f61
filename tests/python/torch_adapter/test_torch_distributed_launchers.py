"""Whole scripts on the back end of torch.distributed. They run on test hosts, for their ports."""

import sys

from harness import LAUNCHER, run_under

TRAINING = """
import os, signal, sys, time
import torch
import torch.distributed as dist
import roundel.torch

dist.init_process_group("roundel")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
for _ in range(2):
    model.zero_grad()
    model(torch.tensor([1.0 + rank])).backward()
    assert model.module.weight.grad.item() == 1.5
"""

BESIDE_GLOO_THEN_A_DEATH = """
dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="gloo"))
assert total == 2
signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.barrier()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
for attempt in (
    lambda: model(torch.ones(1)).backward(),
    lambda: dist.all_reduce(total),
    lambda: dist.all_reduce(total, async_op=True).get_future().wait(),
):
    try:
        attempt()
    except RuntimeError as error:
        print("raised:", "rank 1" in str(error), flush=True)
"""

A_RANK_LEAVES_DURING_A_PASS = """
side = dist.new_group()
if rank == 1:
    dist.all_reduce(torch.ones(1), group=side, async_op=True).get_future()  # It never completes.
    time.sleep(0.5)
    sys.exit()
try:
    model(torch.ones(1)).backward()
except RuntimeError as error:
    print("raised:", "rank 1" in str(error))
"""


def test_under_torchrun_beside_gloo_and_when_a_rank_is_killed(cluster):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    starter = cluster.on("a", *torchrun, "--nproc-per-node=2", "--no-python")
    script = TRAINING + BESIDE_GLOO_THEN_A_DEATH
    result = run_under(starter, script, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=240)
    assert result.stdout.count("raised: True") == 3, result.stderr


def test_under_roundel_run_on_two_hosts_and_when_a_rank_leaves(cluster):
    starter = cluster.on("a", LAUNCHER, "run", "-np", 2, "-H", "a:1,b:1")
    result = run_under(starter, TRAINING + A_RANK_LEAVES_DURING_A_PASS, timeout=240)
    assert result.returncode == 0, result.stderr
    assert "raised: True" in result.stdout

"""Whole scripts on the back end of torch.distributed. They run on test hosts, for their ports."""

from harness import LAUNCHER, python_with, run_under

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


BESIDE_GLOO = """
assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), "2")
assert os.environ["LOCAL_RANK"] == str(roundel.local_rank())
dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="gloo"))
assert total == 2
"""

# Rank 0's first bucket is still on its way when its second is full, and rank 1's is not.
A_HOOK_WHOSE_CALLBACK_COMMUNICATES = """
def in_two_parts(state, bucket):
    first, second = bucket.buffer(), bucket.buffer() * 10
    def finish(_):
        dist.all_reduce(second)
        return first + second
    time.sleep(0.2 * rank)
    return dist.all_reduce(first, async_op=True).get_future().then(finish)

class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.zeros(300_000)) for _ in "ab")
    def forward(self, x):
        return (x * self.a + 100 * x * self.b).sum()

pair = torch.nn.parallel.DistributedDataParallel(Pair(), bucket_cap_mb=1)
pair.register_comm_hook(None, in_two_parts)
for _ in range(3):
    pair.zero_grad()
    pair(torch.tensor(1.0 + rank)).backward()
    assert [each.grad.unique().tolist() for each in pair.parameters()] == [[33], [3300]]
"""

# After each way to start, the addresses at which this rank listens, as /proc/net spells them.
LISTENERS = """
def say_listeners(when):
    own = {os.readlink(entry) for entry in os.scandir("/proc/self/fd")}
    rows = [line.split() for name in ("tcp", "tcp6") for line in open(f"/proc/net/{name}")]
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    print(when, {address.partition(":")[0] for address in listening} or None)

say_listeners("env:")
dist.destroy_process_group()
dist.init_process_group("roundel", "tcp://127.0.0.1:4567", rank=rank, world_size=2)
say_listeners("tcp:")
"""


def test_a_job_on_one_host_listens_on_loopback_at_most(cluster):
    starter = cluster.on("a", LAUNCHER, "run", "-np", 2, "--no-prefix")
    result = run_under(
        starter, TRAINING + LISTENERS + BESIDE_GLOO + 'say_listeners("gloo:")', framework="torch"
    )
    assert result.returncode == 0, result.stderr
    expected = ["env: None", "gloo: {'0100007F'}", "tcp: None"]
    assert sorted(result.stdout.splitlines()) == sorted(expected * 2)


def test_mpirun_needs_no_address_and_without_a_store_only_other_back_ends_fail(cluster):
    script = f"""{TRAINING}{BESIDE_GLOO}
assert os.environ["LOCAL_RANK"] == "0" and "MASTER_ADDR" not in os.environ
assert "libroundel_ucx" not in open("/proc/self/maps").read()
dist.destroy_process_group()

import datetime, socket
roundel.torch.c10d.stores._TIME_TO_CONNECT = datetime.timedelta(seconds=1)
if rank == 0:
    taken = socket.create_server(("", 4567), family=socket.AF_INET6, dualstack_ipv6=True)
os.environ.update(MASTER_ADDR="b", MASTER_PORT="4567")
dist.init_process_group("roundel")
dist.barrier()
try:
    dist.new_group(backend="gloo")
except (RuntimeError, ValueError) as error:
    os.write(1, f"{{error}}\\n".encode())
"""
    result = run_under(cluster.mpirun("mpich", {"a": 1, "b": 1}), script, timeout=240)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("a free port there (rank 0 could not open it: ") == 2


def test_under_torchrun_beside_gloo_and_when_a_rank_is_killed(cluster):
    torchrun = [python_with("torch"), "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    starter = cluster.on("a", *torchrun, "--nproc-per-node=2", "--no-python")
    script = TRAINING + BESIDE_GLOO_THEN_A_DEATH
    result = run_under(
        starter, script, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=240, framework="torch"
    )
    assert result.stdout.count("raised: True") == 3, result.stderr


def test_under_roundel_run_on_two_hosts_and_when_a_rank_leaves(cluster):
    starter = cluster.on("a", LAUNCHER, "run", "-np", 2, "-H", "b:1,a:1")
    script = TRAINING + BESIDE_GLOO + A_HOOK_WHOSE_CALLBACK_COMMUNICATES
    script += A_RANK_LEAVES_DURING_A_PASS
    result = run_under(starter, script, timeout=240, framework="torch")
    assert result.returncode == 0, result.stderr
    assert "raised: True" in result.stdout

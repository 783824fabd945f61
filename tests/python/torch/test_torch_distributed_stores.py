"""Ranks that no launcher of Roundel's has started, and that meet through PyTorch's store.

They run on test hosts, for their ports.
"""

import contextlib
import re
import shutil
import signal
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch

import roundel
from harness import LAUNCHER, ROOT, python_with, run_under, stop, under

PRELUDE = """
import ctypes, datetime, os, signal, sys, time
import torch
import torch.distributed as dist
import roundel.torch as hvd
import roundel

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

# In PyTorch 2.1, destroying a Gloo group hangs if its thread has the last reference to a tensor.
totals = []

def check_job(rank, size, group=None):
    assert (dist.get_rank(), dist.get_world_size()) == (rank, size) == (hvd.rank(), hvd.size())
    dist.all_reduce(total := torch.eye(size)[rank] * (rank + 1), group=group)
    totals.append(total)
    assert total.tolist() == list(range(1, size + 1))

def failure_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        return f"{type(error).__name__} {error}"
    raise AssertionError("no failure")
"""


def run_together(commands, timeout=100):
    """Returns each one's status, output and errors."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        processes = [subprocess.Popen(each, text=True, **pipes) for each in commands]
        for process in processes:
            stack.enter_context(process)
            stack.callback(stop, process)
        outputs = [process.communicate(timeout=timeout) for process in processes]
    return [
        subprocess.CompletedProcess(each.args, each.returncode, *output)
        for each, output in zip(processes, outputs, strict=True)
    ]


def run_ranks(cluster, hosts, script, env=None):
    """Starts a process on each of `hosts`, as a scheduler would that only sets variables."""
    job = {"WORLD_SIZE": len(hosts), "MASTER_ADDR": hosts[0], "MASTER_PORT": 4600, **(env or {})}
    source = PRELUDE + 'rank = int(os.environ["RANK"])\n' + textwrap.dedent(script)
    return run_together(
        under(cluster.on(host), [python_with("torch"), "-c", source], {**job, "RANK": rank})
        for rank, host in enumerate(hosts)
    )


def outputs_of(results):
    for each in results:
        assert each.returncode == 0, each.stderr
    return [each.stdout for each in results]


def test_every_kind_of_store_serves_again_and_with_other_ranks(cluster, tmp_path):
    script = f"""
    dist.init_process_group("roundel")
    check_job(rank, 3)
    check_job(rank, 3, dist.new_group(backend="gloo"))
    assert hvd.local_size() == 3 and "libroundel_ucx" not in open("/proc/self/maps").read()
    dist.destroy_process_group()

    dist.init_process_group("roundel", "tcp://a:4601", rank=2 - rank, world_size=3)
    check_job(2 - rank, 3)
    dist.destroy_process_group()

    if rank > 0:
        dist.init_process_group("roundel", "file://{tmp_path}/one", rank=rank - 1, world_size=2)
        check_job(rank - 1, 2)
        dist.destroy_process_group()

    # Each turn finds the keys of the last, and another rank comes late.
    store = dist.FileStore("{tmp_path}/two", 3)
    for turn in range(3):
        time.sleep(0.1 * (rank == turn))
        dist.init_process_group("roundel", store=store, rank=(rank + turn // 2) % 3, world_size=3)
        check_job((rank + turn // 2) % 3, 3)
        dist.destroy_process_group()

    dist.init_process_group("gloo", "tcp://a:4602", rank=rank, world_size=3)
    pair = dist.new_group([0, 2], backend="roundel")
    check_job(rank, 3, dist.new_group(backend="roundel"))
    if rank != 1:
        dist.all_reduce(total := torch.ones(1), group=pair)
        assert total == 2
    dist.destroy_process_group()

    hvd.init()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 3
    assert "to Roundel it is" in failure_of(dist.init_process_group, "roundel", world_size=4)
    hvd.shutdown()

    limit = datetime.timedelta(seconds=1)
    if rank != 1:
        say(failure_of(dist.init_process_group, "roundel", store=store, rank=rank, world_size=3,
                       timeout=limit))
    """
    first, _, last = outputs_of(run_ranks(cluster, "aaa", script))
    assert first.startswith("PeerLostError rank 1 of 3 did not join the job within 1 s")
    assert last == first


def test_a_launchers_ranks_may_take_other_places(cluster):
    script = f"""{PRELUDE}
rank = int(os.environ["RANK"])
dist.init_process_group("roundel", rank=2 - rank, world_size=3)
check_job(2 - rank, 3)
dist.destroy_process_group()
dist.init_process_group("roundel")
check_job(rank, 3)
dist.destroy_process_group()
if rank < 2:
    dist.init_process_group("roundel", rank=rank, world_size=2)
    check_job(rank, 2)
    dist.destroy_process_group()
dist.init_process_group("roundel")
check_job(rank, 3)
"""
    result = run_under(cluster.on("a", LAUNCHER, "run", "-np", 3), script, framework="torch")
    assert result.returncode == 0, result.stderr


def test_spawned_and_forked_processes_form_jobs_of_their_own(cluster, tmp_path):
    script = tmp_path / "spawn.py"
    script.write_text(f"""{PRELUDE}
def work(rank, method):
    dist.init_process_group("roundel", rank=rank, world_size=2)
    check_job(rank, 2)
    say(method)

if __name__ == "__main__":
    hvd.init()
    for method in ("fork", "spawn"):
        torch.multiprocessing.start_processes(work, (method,), nprocs=2, start_method=method)
    assert hvd.size() == 1 and hvd.allreduce(torch.ones(1)) == 1
""")
    starter = cluster.on("a", LAUNCHER, "run", "-np", 1, "--no-prefix")
    results = run_together([under(starter, [python_with("torch"), script])])
    assert outputs_of(results)[0].split() == ["fork", "fork", "spawn", "spawn"]


def test_lightning_starts_its_own_ranks(cluster, tmp_path):
    pytest.importorskip("lightning_fabric")
    script = tmp_path / "fabric.py"
    script.write_text(f"""{PRELUDE}
from lightning_fabric import Fabric, strategies
strategy = strategies.DDPStrategy(process_group_backend="roundel")
fabric = Fabric(accelerator="cpu", strategy=strategy, devices=2)
fabric.launch()
check_job(fabric.global_rank, 2)
say(dist.get_backend())
""")
    results = run_together([under(cluster.on("a"), [python_with("torch"), script])])
    assert outputs_of(results)[0].split() == ["roundel"] * 2


@pytest.mark.skipif(
    not hasattr(torch.distributed.Backend, "_ensure_backend_registered"),
    reason="this PyTorch has no entry points for back ends",
)
def test_the_entry_point_needs_no_import(cluster, tmp_path):
    declared = re.search(
        r'\[project\.entry-points\."(.*)"\]\n(.*) = "(.*)"', (ROOT / "pyproject.toml").read_text()
    )
    (info := tmp_path / "roundel-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: roundel\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[{}]\n{} = {}\n".format(*declared.groups()))
    script = f"""
    import sys, torch, torch.distributed as dist
    sys.path.append("{tmp_path}")
    assert "roundel.torch" not in sys.modules
    dist.init_process_group("roundel")
    dist.all_reduce(total := torch.ones(1))
    assert total == 2 and sys.modules["roundel"].size() == 2
    """
    result = run_under(cluster.on("a", LAUNCHER, "run", "-np", 2), script, framework="torch")
    assert result.returncode == 0, result.stderr


def test_torchrun_on_two_hosts_restarts_after_a_death(cluster, tmp_path):
    script = f"""{PRELUDE}
rank, died = int(os.environ["RANK"]), "{tmp_path}/died"
is_first = not os.path.exists(died)
if not is_first:
    hvd.init()
dist.init_process_group("roundel")
check_job(rank, 3)
assert hvd.local_size() == int(os.environ["LOCAL_WORLD_SIZE"])
if is_first:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.barrier()
    if rank == 2:
        time.sleep(0.2)
        open(died, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    say(failure_of(dist.barrier))
    sys.exit(1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1000))
model(torch.full([1000], float(rank))).sum().backward()
assert model.module.weight.grad.unique().tolist() == [1]
say("trained")
"""
    torchrun = [python_with("torch"), "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=a", "--master-port=4610", "--max-restarts=1", "--no-python"]
    results = run_together(
        under(
            cluster.on(host, *torchrun, f"--node-rank={node}", f"--nproc-per-node={ranks}"),
            [python_with("torch"), "-c", script],
        )
        for node, (host, ranks) in enumerate({"a": 2, "b": 1}.items())
    )
    first, second = (each.splitlines() for each in outputs_of(results))
    assert [bool(re.match("PeerLostError .*rank 2", line)) for line in first[:2]] == [True, True]
    assert first[2:] + second == ["trained"] * 3


@pytest.fixture
def with_docker0(cluster):
    """The same address on every host, on an interface that leads nowhere."""
    for host in cluster.hosts:
        cluster.run(host, "ip", "link", "add", "docker0", "up", "type", "veth", "peer", "vethd")
        cluster.run(host, "ip", "link", "set", "vethd", "up")
        cluster.run(host, "ip", "address", "add", "172.17.0.1/16", "dev", "docker0")
    yield cluster
    for host in cluster.hosts:
        cluster.run(host, "ip", "link", "delete", "docker0")


def test_three_hosts_move_data_and_leave_the_program_alone(with_docker0, tmp_path):
    script = f"""
    def what_ucx_could_change():
        libc, action = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        handlers = [libc.sigaction(each, None, action) or action.raw[:8] for each in range(1, 32)]
        code = [ctypes.string_at(getattr(libc, each), 16) for each in ("mmap", "munmap", "brk")]
        libc.getenv.restype = ctypes.c_char_p
        return handlers, code, libc.getenv(b"UCX_NET_DEVICES")

    def listeners():
        own = {{os.readlink(entry) for entry in os.scandir("/proc/self/fd")}}
        rows = [line.split() for line in open("/proc/net/tcp")]
        return {{row[1][2:8] for row in rows if row[3] == "0A" and f"socket:[{{row[9]}}]" in own}}

    before = what_ucx_could_change()
    dist.init_process_group("roundel", "file://{tmp_path}/store", rank=rank, world_size=4)
    assert what_ucx_could_change() == before
    assert listeners() == {{"004D0A"}}  # 10.77.0.
    assert "libuct_" not in open("/proc/self/maps").read()
    check_job(rank, 4)
    dist.destroy_process_group()

    # Rank 0 reaches this store over loopback.
    os.environ["MASTER_ADDR"] = "localhost" if rank == 0 else "a"
    dist.init_process_group("roundel")
    assert listeners() == {{"004D0A"}} and hvd.local_size() == (2 if rank % 2 else 1)
    for length in (1, 7_000, 3_000_001):
        dist.all_reduce(values := torch.arange(length) * (rank + 1))
        assert torch.equal(values, torch.arange(length) * 10)
        dist.all_to_all_single(got := torch.empty(4, length), torch.full([4, length], 1.0 * rank))
        assert [row.unique().tolist() for row in got] == [[0], [1], [2], [3]]
        mean = hvd.allreduce(torch.full([length], 2 * rank))
        assert mean.unique().tolist() == [3]
    dist.destroy_process_group()

    os.environ["GLOO_SOCKET_IFNAME"] = "eth9" if rank == 2 else ""
    say(failure_of(dist.init_process_group, "roundel", "tcp://a:4603", rank=rank, world_size=4))
    del os.environ["GLOO_SOCKET_IFNAME"]

    # The root is done, and exits, before the others have it all.
    dist.init_process_group("roundel", "tcp://a:4604", rank=rank, world_size=4)
    dist.broadcast(values := torch.full([5_000_000], rank), src=2)
    assert values.min() == values.max() == 2
    """
    refusal = (
        "UsageError rank 2 on host c cannot reach the other hosts: GLOO_SOCKET_IFNAME names "
        "'eth9', but there is no such interface\n"
    )
    assert outputs_of(run_ranks(with_docker0, "abcb", script)) == [refusal] * 4


def test_a_rank_that_leaves_freezes_or_dies_is_named(cluster):
    script = """
    def start(port):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("roundel", f"tcp://a:{port}", rank=rank, world_size=3)
        check_job(rank, 3)

    start(4605)
    if rank == 2:
        hvd.shutdown()
    else:
        say(failure_of(dist.barrier))

    os.environ["ROUNDEL_PEER_TIMEOUT"] = "2"
    start(4606)
    pid = hvd.broadcast_object(os.getpid(), root_rank=2)
    dist.barrier()
    if rank == 2:
        time.sleep(0.2)
        os.kill(pid, signal.SIGSTOP)
    else:
        say(failure_of(dist.barrier))
        if rank == 0:
            hvd.shutdown()
            os.kill(pid, signal.SIGCONT)

    # A child that outlives the rank does not keep its connections open.
    os.environ["ROUNDEL_PEER_TIMEOUT"] = "20"
    start(4607)
    if rank == 2 and (child := os.fork()) == 0:
        os.closerange(1, 3)
        time.sleep(30)
        os._exit(0)
    child = hvd.broadcast_object(child if rank == 2 else None, root_rank=2)
    if rank == 2:
        time.sleep(0.2)
        os.kill(pid, signal.SIGKILL)
    say(failure_of(dist.barrier))
    if rank == 0:
        os.kill(child, signal.SIGKILL)
    """
    *survivors, lost = run_ranks(cluster, "abc", script)
    assert lost.returncode == -signal.SIGKILL, lost.stderr
    for output in outputs_of(survivors):
        left, frozen, dead = output.splitlines()
        assert "rank 2 on host c has shut down" in left
        assert "rank 2 on host c has sent no heartbeat for 2 s" in frozen
        assert "the connection to rank 2 failed" in dead


def test_without_ucx_every_rank_says_what_to_install(cluster, tmp_path):
    package = Path(roundel.__file__).parent
    shutil.copy(package / "lib" / "libroundel.so", tmp_path)
    script = f"""
    import ctypes, os, torch.distributed as dist
    if os.environ["RANK"] == "1":
        ctypes.CDLL("{tmp_path}/libroundel.so")
    import roundel.torch
    dist.init_process_group("roundel")
    """
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "a", "MASTER_PORT": 4608}
    command = [python_with("torch"), "-c", textwrap.dedent(script)]
    for result in run_together(
        under(cluster.on(host), command, {**job, "RANK": rank}) for rank, host in enumerate("ab")
    ):
        assert re.search("rank 1 on host b .* UCX, which cannot be loaded .* wheel", result.stderr)

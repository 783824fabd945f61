"""Ranks that are deadlocked, slow, frozen or cut off, and signals that find a rank blocked."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from launching import all_dead, eventually, layouts
from namespaces import Cluster

# The watchdog's pace follows the warning time. At the default, a deadlock takes 4 s to find.
QUICK = {"ROUNDEL_STALL_CHECK_TIME_SECONDS": 2}


def line_of(folder, marker):
    lines = (folder / "job0.py").read_text().splitlines()
    return f"job0.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(marker))}"


def test_an_extra_batch_ends_the_job_with_each_ranks_line(start_job, layout, tmp_path):
    script = """
        roundel.init()
        say("started", time.time())
        for step in range(3 + (roundel.rank() == 1)):
            roundel.allreduce(np.ones(4), name="gradients")  # step
        try:
            roundel.allreduce(np.ones(1), name="metrics")  # epoch
        finally:
            say("released", time.time())
    """
    job = start_job(script, env={} if layout.mpi is None else QUICK)
    assert job.finish() != 0
    assert (
        f"the ranks are deadlocked: rank 1 waits for allreduce 'gradients' at "
        f"{line_of(tmp_path, '# step')}; ranks 0, 2 wait for allreduce 'metrics' at "
        f"{line_of(tmp_path, '# epoch')}. If ranks run different numbers of steps, call join()"
    ) in job.output
    if layout.supervised:
        assert "failed first: the ranks are deadlocked" in job.output.splitlines()[-1]
    else:
        started, released = (float(job.wait_for(rf"{w} (\S+)")[0]) for w in ("started", "released"))
        assert released - started < 10


@layouts("run", "mpich-hosts")
def test_a_deadlock_that_a_thread_can_resolve_is_reported_and_then_resolved(start_job, tmp_path):
    script = """
        roundel.init()
        first, second = "ab" if roundel.rank() == 0 else "ba"
        def rescue():
            while not os.path.exists("go"):
                time.sleep(0.05)
            roundel.allreduce(np.ones(1), name=second)
        thread = threading.Thread(target=rescue, name="prefetcher")
        thread.start()
        roundel.allreduce(np.ones(1), name=first)  # waits
        thread.join()
    """
    job = start_job(script, ranks=2, env=QUICK)
    job.wait_for("the thread 'prefetcher' on rank 0 could still submit")
    assert f"rank 1 waits for allreduce 'b' at {line_of(tmp_path, '# waits')}" in job.output
    (tmp_path / "go").touch()
    assert job.finish() == 0, job.output


@layouts("run")
def test_the_stall_limit_ends_a_deadlock_that_a_timer_might_have_resolved(start_job):
    script = """
        roundel.init()
        timer = threading.Timer(300, print)
        timer.daemon = True
        timer.start()
        roundel.allreduce(np.ones(1), name=f"of rank {roundel.rank()}")
    """
    job = start_job(script, ranks=2, env=QUICK | {"ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS": 3})
    assert job.finish() != 0
    assert "seem to be deadlocked" in job.output
    assert "has waited 3 s, the limit set by" in job.output.splitlines()[-1]


@layouts("run")
def test_a_data_loaders_threads_do_not_hide_a_deadlock_in_pytorch(start_job, tmp_path):
    script = """
        import concurrent.futures, torch, tqdm
        import horovod.torch as hvd
        hvd.init()
        pool = concurrent.futures.ThreadPoolExecutor()
        pool.submit(int).result()
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        loader = torch.utils.data.DataLoader(torch.ones(3 + hvd.rank(), 2), num_workers=1)
        for batch in tqdm.tqdm(loader, file=open(os.devnull, "w")):
            optimizer.zero_grad()
            model(batch).sum().backward(); optimizer.step()  # step
        hvd.allreduce(torch.ones(1), name="accuracy")  # epoch
    """
    job = start_job(script, ranks=2, env=QUICK, framework="torch")
    assert job.finish() != 0
    step, epoch = line_of(tmp_path, "# step"), line_of(tmp_path, "# epoch")
    waits = rf"rank 0 waits for .*accuracy' at {epoch}; rank 1 waits for .* at {step}\."
    assert re.search(waits, job.output.splitlines()[-1]), job.output


@layouts("run")
def test_a_graph_is_only_reported_and_then_gives_way_to_the_signal_handler(start_job, tmp_path):
    script = """
        import tensorflow as tf
        import horovod.tensorflow as hvd
        hvd.init()
        def save(*_):
            open(f"saved{hvd.rank()}", "w").close()
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        step = tf.function(lambda: hvd.allreduce(tf.ones(2), name=f"n{hvd.rank()}"))
        step()  # waits
    """
    job = start_job(script, ranks=2, env=QUICK, framework="tensorflow")
    job.wait_for("because a running graph on rank 0 could still submit")
    place = line_of(tmp_path, "# waits")
    assert re.search(rf"rank 1 waits for allreduce '.*n1.*' at {place}", job.output), job.output
    job.launcher.terminate()
    job.finish()
    assert sorted(each.name for each in tmp_path.glob("saved*")) == ["saved0", "saved1"], job.output


@layouts("run")
def test_a_signal_reaches_the_handler_of_a_rank_that_waits_in_init(start_job, tmp_path):
    script = """
        def leave(*_):
            roundel.shutdown()
            sys.exit("the handler ran")
        signal.signal(signal.SIGUSR1, leave)
        if os.environ["HOROVOD_RANK"] == "1":
            time.sleep(300)
        say("pid", os.getpid())
        roundel.init()
    """
    job = start_job(script, ranks=2)
    pid = int(job.wait_for(r"pid (\d+)")[0])
    eventually(lambda: f"@roundel-{os.geteuid()}-" in Path("/proc/net/unix").read_text())
    time.sleep(0.3)
    os.kill(pid, signal.SIGUSR1)
    assert job.finish() != 0
    assert "the handler ran" in job.output


def test_a_slow_rank_is_named_once_and_is_not_taken_for_frozen(start_job, layout):
    # It sleeps, and then computes without letting go of the GIL, each for over the peer timeout.
    script = """
        import ctypes
        roundel.init()
        roundel.barrier()
        if roundel.rank() == 2:
            time.sleep(1.6)
            ctypes.PyDLL(None).usleep(1_600_000)
        say("sum", roundel.allreduce(np.ones(1), name="loss", op=roundel.Sum)[0])
    """
    job = start_job(script, env=QUICK | {"ROUNDEL_PEER_TIMEOUT": 1.5})
    assert job.finish() == 0, job.output
    assert job.output.count("sum 3.0") == 3
    assert re.findall("roundel: .*", job.output) == [
        "roundel: rank 0: allreduce 'loss' has waited 2 s. Missing ranks: 2"
        + (" (on b)" if layout.two_hosts else "")
    ]


def test_an_exception_ends_ranks_that_are_busy_elsewhere(start_job):
    script = """
        roundel.init()
        say("is", os.getpid())
        roundel.barrier()
        if roundel.rank() == 1:
            raise KeyError("label")
        time.sleep(300)
    """
    job = start_job(script)
    pids = [int(pid) for pid in job.wait_for(r"is (\d+)", 3)]
    assert job.finish() != 0
    assert "KeyError: 'label'" in job.output
    eventually(lambda: all_dead(pids))


@layouts("run")
def test_an_exception_is_named_although_the_script_shut_down_first(start_job):
    script = """
        roundel.init()
        try:
            {}["label"] if roundel.rank() == 1 else time.sleep(300)
        finally:
            roundel.shutdown()
    """
    job = start_job(script)
    assert job.finish() != 0
    assert job.output.endswith("failed first: KeyError: 'label'\n"), job.output


TRAINING = """
    roundel.init()
    roundel.barrier()
    say("rank", roundel.rank(), "is", os.getpid())
    while True:
        roundel.allreduce(np.ones(1000))
        time.sleep(0.01)
"""


def test_a_frozen_rank_is_named_and_the_job_ends(start_job, layout):
    job = start_job(TRAINING, env={"ROUNDEL_PEER_TIMEOUT": 1.5})
    pids = {int(rank): int(pid) for rank, pid in job.wait_for(r"rank (\d) is (\d+)", 3)}
    os.kill(pids[1], signal.SIGSTOP)
    assert job.finish() != 0
    name = "rank 1 on host b" if layout.two_hosts else "rank 1"
    assert set(re.findall(r"(rank \d[ a-z]*) has sent no heartbeat for 1.5 s", job.output)) == {
        name
    }
    if layout.supervised:
        verdict = f"rank 1 on {layout.host_of(1)} failed first: it is frozen"
        assert verdict in job.output.splitlines()[-1]
    eventually(lambda: all_dead(pids.values()))


@layouts("run")
def test_a_job_that_is_suspended_as_a_whole_goes_on(start_job, tmp_path):
    script = """
        roundel.init()
        say("is", os.getpid())
        while roundel.rank() == 1 and not os.path.exists("go"):
            time.sleep(0.01)
        roundel.barrier()
    """
    limits = ("PEER_TIMEOUT", "STALL_CHECK_TIME_SECONDS", "STALL_SHUTDOWN_TIME_SECONDS")
    job = start_job(script, ranks=2, env={f"ROUNDEL_{name}": 3 for name in limits})
    pids = [int(pid) for pid in job.wait_for(r"is (\d+)", 2)]
    for number, pause in ((0, 0.2), (signal.SIGSTOP, 3.2), (signal.SIGCONT, 0.4)):
        for pid in pids:
            os.kill(pid, number)
        time.sleep(pause)
    (tmp_path / "go").touch()
    assert job.finish() == 0, job.output
    assert "roundel:" not in job.output


@layouts("run")
def test_a_rank_whose_warning_nobody_reads_is_not_taken_for_frozen(start_job):
    script = """
        import fcntl
        roundel.init()
        if roundel.rank() == 0:
            _, full = os.pipe()
            os.write(full, bytes(fcntl.fcntl(full, fcntl.F_GETPIPE_SZ)))
            os.dup2(full, 2)
        else:
            time.sleep(3)
        roundel.barrier()
        os._exit(0)
    """
    limits = {"ROUNDEL_STALL_CHECK_TIME_SECONDS": 0.5, "ROUNDEL_PEER_TIMEOUT": 1.5}
    job = start_job(script, ranks=2, env=limits)
    assert job.finish() == 0, job.output


@layouts("run")
def test_a_script_that_prints_an_error_with_the_hook_goes_on(start_job):
    script = """
        roundel.init()
        sys.excepthook(KeyError, KeyError("minor"), None)
        say("sum", roundel.allreduce(np.ones(1), op=roundel.Sum)[0])
    """
    job = start_job(script, ranks=2)
    assert job.finish() == 0, job.output
    assert job.output.count("sum 2.0") == 2


@pytest.fixture
def own_hosts():
    with Cluster(2) as hosts:
        yield hosts


@layouts("run-openmpi-hosts", "run-mpich-hosts", "openmpi-hosts", "mpich-hosts")
def test_a_cut_link_is_named_and_the_ranks_on_both_sides_end(own_hosts, start_job, layout):
    job = start_job(TRAINING, ranks=2, env={"ROUNDEL_PEER_TIMEOUT": 1.5}, hosts=own_hosts)
    pids = [int(pid) for pid in job.wait_for(r"is (\d+)", 2)]
    own_hosts.run("b", "ip", "link", "set", own_hosts.interface("b"), "down")
    job.wait_for("rank 1 on host b has sent no heartbeat for 1.5 s.* the link to its host is cut")
    eventually(lambda: all_dead(pids))
    if layout.supervised:
        assert job.finish() != 0
        assert "rank 1 on b failed first: it is frozen or its link is cut" in job.output

"""Real deaths. The ranks are started by hand, so that no launcher ends the survivors for them."""

import contextlib
import signal
import subprocess
import sys
import textwrap
import uuid

import pytest

from harness import environment, launch

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import roundel

roundel.init()
rank = roundel.rank()

def report(call):
    try:
        while True:
            call()
    except roundel.PeerLostError as error:
        print(error.rank, error)
"""


@contextlib.contextmanager
def started(size, script, env=None):
    job = {"ROUNDEL_JOB_ID": uuid.uuid4().hex, "ROUNDEL_SIZE": str(size), **(env or {})}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(size):
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script)],
                env=environment({**job, "ROUNDEL_RANK": str(rank)}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield ranks


def output_of(process):
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 0
    return output


@pytest.mark.parametrize(
    ("victim", "call"),
    [
        (0, "roundel.allreduce_(values[:1])"),
        (1, "roundel.allreduce_(values)"),
        (2, "roundel.broadcast_(values, 2)"),
        (1, "roundel.synchronize(roundel.alltoall_async(values))"),
    ],
)
def test_survivors_name_a_rank_killed_in_the_middle_of_its_work(victim, call):
    script = f"""
        values = np.zeros(3_000_000, np.float32)
        {call}
        if rank == {victim}:
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGKILL]).start()
        report(lambda: {call})
    """
    with started(3, script) as ranks:
        for survivor in {0, 1, 2} - {victim}:
            output = output_of(ranks[survivor])
            assert output.startswith(f"{victim} ")
            assert f"cannot complete: rank {victim} died" in output


def test_a_rank_that_ends_early_is_told_from_one_that_died():
    with started(2, "if rank == 0: report(roundel.barrier)") as ranks:
        assert "rank 1 has shut down or reached the end of its program" in output_of(ranks[0])


def test_a_forked_child_does_not_hide_its_parents_death():
    script = """
        if rank == 1:
            if os.fork() == 0:
                sys.stdin.read()  # Lives until the test closes the pipe.
            os._exit(0)
        report(roundel.barrier)
    """
    with started(2, script) as ranks:
        assert "rank 1 died" in output_of(ranks[0])


def test_a_forked_child_cannot_communicate_and_its_exit_is_harmless():
    script = """
        if (child := os.fork()) == 0:
            try:
                roundel.barrier()
            except roundel.UsageError as error:
                print(roundel.rank(), error)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        print(roundel.allreduce(rank + 1, op=roundel.Sum))
    """
    with started(2, script) as ranks:
        assert output_of(ranks[1]).splitlines() == [
            "1 this process was forked from rank 1 and cannot communicate for it",
            "3",
        ]


def test_a_forked_child_cannot_wait_for_its_parents_operation():
    script = """
        if rank == 0:
            handle = roundel.allreduce_async(1.0, name="pending")
            if (child := os.fork()) == 0:
                signal.alarm(30)
                try:
                    roundel.synchronize(handle)
                except roundel.UsageError as error:
                    print(error)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        roundel.barrier()
    """
    with started(2, script) as ranks:
        assert "forked from rank 0" in output_of(ranks[0])


def test_a_rank_exits_cleanly_while_daemon_threads_are_in_collectives():
    script = """
        def work(name):
            try:
                while True:
                    roundel.allreduce(np.ones(100_000), name=name)
            except roundel.CollectiveError:
                pass

        for name in ("a", "b", f"only on rank {rank}"):
            threading.Thread(target=work, args=[name], daemon=True).start()
        time.sleep(0.2)
        print("the end")
    """
    with started(2, script) as ranks:
        assert [output_of(each) for each in ranks] == ["the end\n"] * 2


def test_ctrl_c_reaches_a_blocked_rank_and_its_operation_still_completes():
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if rank == 0:
            # The other thread can then print only once the engine has let go of the GIL.
            sys.setswitchinterval(1000)
            values, gate = np.full(1000, 2.0), threading.Lock()
            gate.acquire()
            threading.Thread(target=lambda: gate.acquire() and print("blocked")).start()
            try:
                gate.release()
                roundel.allreduce(values, name="slow")
            except KeyboardInterrupt:
                print("interrupted")
        roundel.barrier()
        if rank == 1:
            print(roundel.allreduce(np.zeros(1000), name="slow").mean())
        roundel.barrier()
    """
    with started(2, script) as ranks:
        assert ranks[0].stdout.readline() == "blocked\n"
        ranks[0].send_signal(signal.SIGINT)
        assert output_of(ranks[0]) == "interrupted\n"
        assert output_of(ranks[1]) == "1.0\n"


def test_the_launcher_blames_the_rank_that_raised():
    script = PRELUDE + "if rank == 1: raise KeyError('the cause')\nroundel.barrier()"
    result = launch(3, sys.executable, "-c", script)
    assert result.returncode == 1
    assert "[1]<stderr>:KeyError: 'the cause'" in result.stderr
    assert "Process 1 exit with status code 1." in result.stderr


WORKERS = """
import multiprocessing, sys
import roundel

if sys.argv[1] == "top":
    roundel.init()

def ask(_):
    try:
        roundel.barrier()
    except ValueError as error:
        return roundel.rank(), roundel.size(), "cannot communicate" in str(error)

if __name__ == "__main__":
    roundel.init()
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(ask, [0]) == [(roundel.rank(), 2, True)], method
        assert roundel.allreduce(1, op=roundel.Sum) == 2
    print("done")
"""


@pytest.mark.parametrize("init_at", ["top", "main"])
def test_workers_know_their_rank_and_leave_the_job_alone(tmp_path, init_at):
    (tmp_path / "script.py").write_text(WORKERS)
    result = launch(2, sys.executable, tmp_path / "script.py", init_at)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("done") == 2

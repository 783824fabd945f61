"""What the launcher's tests share."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import ROOT, environment, stop

PACKAGE = ROOT / "python" / "roundel"
ROUNDEL = PACKAGE / "bin" / "roundel"
CPUS = sorted(os.sched_getaffinity(0))
HOST = os.uname().nodename
TIMEOUT = 60
SLEEP = "exec sleep 300"


def layouts(*names):
    """Runs a test of faults in these of its layouts only."""
    return pytest.mark.parametrize("layout", names, indirect=True)


def python(code):
    preamble = "import os, signal, sys, time\nrank = int(os.environ['HOROVOD_RANK'])\n"
    return [sys.executable, "-S", "-c", preamble + code]


def sh(script):
    return ["sh", "-c", "rank=$HOROVOD_RANK\n" + script]


def default_signals():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


class LoggedLaunch:
    """A launcher at work in `folder`, whose stdout and stderr go to the file `log`."""

    timeout = TIMEOUT

    def __init__(self, command, folder, env, log):
        self.folder, self.log = folder, log
        with log.open("wb") as output:
            self.launcher = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment(env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=default_signals,
            )

    def close(self):
        stop(self.launcher)
        print(self.output)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def until(self, condition):
        """Returns the condition's first true value."""
        deadline = time.monotonic() + self.timeout
        while True:
            has_ended = self.launcher.poll() is not None
            if found := condition():
                return found
            assert not has_ended, f"the job has ended:\n{self.output}"
            assert time.monotonic() < deadline, f"the job takes too long:\n{self.output}"
            time.sleep(0.02)


def lines_of(rank, output, stream="stdout"):
    prefix = f"[{rank}]<{stream}>:"
    lines = output.decode().splitlines()
    return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]


def variables_of(rank, output):
    return dict(line.split("=", 1) for line in lines_of(rank, output))


def read_numbers(job, lines):
    return [int(n) for _ in range(lines) for n in job.stdout.readline().split(b":")[1].split()]


def last_line(output):
    return output.decode().splitlines()[-1]


def verdict(rank, cause, host=HOST):
    return f"roundel: rank {rank} on {host} failed first: {cause}"


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


def all_dead(pids):
    return all(state_of(pid) in ("gone", "Z") for pid in pids)


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def hidden(cluster, host, path):
    """Covers a file or folder on one of the test hosts."""
    cover = ["-t", "tmpfs", "tmpfs"] if Path(path).is_dir() else ["--bind", "/dev/null"]
    cluster.run(host, "mount", *cover, path)
    try:
        yield
    finally:
        cluster.run(host, "umount", "--lazy", path)


# Each rank prints the ids of itself, of a child, and of a daemon that has left its session.
FAMILY = "sleep 300 & echo $$ $! $(setsid sh -c 'sleep 300 >&2 & echo $!')\n"

# What PyTorch's store does. Every rank prints the variables, and rank 0 who has come.
MEET = """
import socket
place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
print(*place)
if os.environ["RANK"] == "0":
    server = socket.create_server(place)
    others = range(1, int(os.environ["WORLD_SIZE"]))
    print(sorted(int(server.accept()[0].recv(9)) for _ in others))
else:
    while (client := socket.socket()).connect_ex(place):
        time.sleep(0.01)
    client.send(os.environ["RANK"].encode())
"""


def meeting_place(out, ranks):
    (place,) = {lines_of(rank, out)[0] for rank in range(ranks)}
    assert lines_of(0, out)[1] == str(list(range(1, ranks)))
    address, port = place.split()
    return address, int(port)

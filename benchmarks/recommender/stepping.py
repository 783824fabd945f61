"""Programs that print the time of each step, and that run only while it is their turn."""

import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import fmean

PATIENCE_SECONDS = 600


class ContenderError(RuntimeError):
    pass


def ranks_of(pid: int) -> list[int]:
    """The leaves of a launcher's tree of processes."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for file in lists for word in file.read_text().split()]
    return [rank for child in children for rank in ranks_of(child)] or [pid]


class Contender:
    def __init__(
        self, name: str, command: Sequence[str], cpus: Sequence[int], variables: Mapping[str, str]
    ) -> None:
        self.name = name
        self.output = ""
        self._seen = 0
        self._is_launcher = "-np" in command
        # A stopped process would otherwise outlive a driver that is killed.
        prefix = ["setpriv", "--pdeathsig", "KILL", "taskset", "-c", ",".join(map(str, cpus))]
        prefix += ["choom", "-n", "1000", "--"]  # If memory runs out, these go first.
        self._process = subprocess.Popen(
            [*prefix, *command],
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def warm_up(self, steps: int) -> None:
        for _ in range(steps):
            self._next_step()
        self._signal(signal.SIGSTOP)

    def take_turn(self, seconds: float) -> float:
        """Returns the mean time of a step, in seconds."""
        while self._read(0):
            pass
        self._seen = len(self.output)
        self._signal(signal.SIGCONT)
        self._next_step()  # It includes the pause, and refills the caches.
        steps = [self._next_step()]
        while sum(steps) < seconds:
            steps.append(self._next_step())
        self._signal(signal.SIGSTOP)
        return fmean(steps)

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.kill()
        self._process.communicate()

    def _signal(self, number: int) -> None:
        if self._process.poll() is None:
            for pid in ranks_of(self._process.pid) if self._is_launcher else [self._process.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _read(self, timeout: float) -> bool:
        assert self._process.stdout is not None
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            return False
        chunk = os.read(self._process.stdout.fileno(), 1 << 16)
        if not chunk:
            raise ContenderError(f"{self.name} ended:\n{self.output[-2000:]}")
        self.output += chunk.decode(errors="replace")
        return True

    def _next_step(self) -> float:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := re.compile(r"step_time=([\d.]+).*\n").search(self.output, self._seen)):
            if not self._read(max(0, deadline - time.monotonic())):
                raise ContenderError(f"{self.name} took no step in {PATIENCE_SECONDS} s")
        self._seen = found.end()
        return float(found[1]) / 1e3


class SideBySide:
    """Contenders that take their turn at once. The slowest sets the pace, as among ranks."""

    def __init__(self, *members: Contender) -> None:
        self._members = members

    def take_turn(self, seconds: float) -> float:
        with ThreadPoolExecutor(len(self._members)) as threads:
            turns = [threads.submit(member.take_turn, seconds) for member in self._members]
        return max(turn.result() for turn in turns)

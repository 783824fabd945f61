"""A contender's ranks, which run only while they carry out a command."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from driver.contenders import Contender, Placement
from driver.isolation import die_with_parent
from namespaces import Cluster

WORKER = Path(__file__).resolve().parents[1] / "worker.py"
TIMEOUT_SECONDS = 300


class BenchmarkError(Exception):
    """A contender failed, hung or gave a wrong result."""


class NotInstalledError(Exception):
    pass


class Job:
    """Between commands the ranks are stopped: timers and spinning would disturb the next job."""

    def __init__(
        self, contender: Contender, placement: Placement, cluster: Cluster | None = None
    ) -> None:
        if not contender.python.exists():
            raise NotInstalledError(f"install it with `scripts/install-peers {contender.peer}`")
        variables = contender.environment() | placement.variables
        command = contender.command(len(placement.cpus))
        if cluster and contender.mpi:
            slots = dict.fromkeys(cluster.hosts, contender.slots)
            command = [*cluster.mpirun(contender.mpi, slots, variables), str(contender.python)]
        self._name = contender.name
        self._folder = tempfile.TemporaryDirectory(prefix="roundel-bench-")
        self._log = Path(self._folder.name, "log")
        self._launcher: subprocess.Popen[bytes] | None = None
        self._connections: list[Connection] = []
        self._pids: list[int] = []
        try:
            self._start(command, variables, len(placement.cpus), contender.rank_variable)
            loaded = self._exchange(
                module=contender.module,
                size=len(placement.cpus),
                cpus=placement.cpus,
                folder=self._folder.name,
            )[0]
            if "missing" in loaded:
                raise NotInstalledError(loaded["missing"])
        except BaseException:
            self.close()
            raise
        self.version: str = loaded["version"]

    def run(self, command: str, **arguments: Any) -> list[Any]:
        """Calls a method of `workloads.commands.Commands` on every rank."""
        return self._exchange(command=command, arguments=arguments)

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        self._pids = []
        for connection in self._connections:
            connection.close()
        if self._launcher is not None:
            # A launcher that may finish removes its library's files; a killed one takes its ranks.
            with suppress(subprocess.TimeoutExpired):
                self._launcher.wait(10)
            self._launcher.kill()
            self._launcher.wait()
        self._folder.cleanup()

    def _start(
        self, command: list[str], variables: dict[str, str], ranks: int, rank_variable: str
    ) -> None:
        address = f"{self._folder.name}/socket"
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("wb") as log:
            listener.bind(address)
            listener.listen(ranks)
            self._launcher = subprocess.Popen(
                [*command, WORKER, address, rank_variable],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while len(self._connections) < ranks:
                if wait([listener], 0.1):
                    self._connections.append(Connection(listener.accept()[0].detach()))
                elif self._launcher.poll() is not None or time.monotonic() > deadline:
                    raise self._failure("did not start")
        self._pids = [greeting["pid"] for greeting in self._receive()]

    def _exchange(self, **request: Any) -> list[Any]:
        message = json.dumps(request).encode()
        try:
            for connection in self._connections:
                connection.send_bytes(message)
        except ConnectionError:
            raise self._failure("lost a rank") from None
        self._signal(signal.SIGCONT)
        replies = self._receive()
        self._signal(signal.SIGSTOP)
        return [reply["result"] for reply in replies]

    def _receive(self) -> list[Any]:
        """One message from each rank, in no particular order."""
        replies = []
        waiting: list[Connection] = list(self._connections)
        while waiting:
            ready: Sequence[object] = wait(waiting, TIMEOUT_SECONDS)
            if not ready:
                raise self._failure(f"gave no answer for {TIMEOUT_SECONDS} s")
            for connection in [each for each in waiting if each in ready]:
                waiting.remove(connection)
                try:
                    replies.append(json.loads(connection.recv_bytes()))
                except (EOFError, ConnectionError):
                    raise self._failure("lost a rank") from None
                if "error" in replies[-1]:
                    raise self._failure(f"failed:\n{replies[-1]['error']}")
        return replies

    def _signal(self, number: int) -> None:
        for pid in self._pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _failure(self, what: str) -> BenchmarkError:
        time.sleep(0.5)  # The launcher may still be passing on a rank's last words.
        output = self._log.read_text(errors="replace")[-4000:]
        return BenchmarkError(f"{self._name} {what}\n{output}".rstrip())

"""Starts real ranks under the real launcher, always with a time limit."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
import weakref
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from socket import AF_UNIX, socket
from typing import ClassVar

import cloudpickle

import roundel

ROOT = Path(__file__).resolve().parents[3]
LAUNCHER = Path(roundel.__file__).parent / "bin" / "roundel"
FORK_SERVER = "ROUNDEL_TEST_FORK_SERVER"


def environment(extra=None):
    """This process's variables, such that a child imports the same roundel and the same tests."""
    paths = [Path(roundel.__file__).parents[1], Path(__file__).parent, ROOT]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **(extra or {})}


def python_with(framework):
    """An interpreter that starts at once, with one of the fork server's KINDS imported.

    See fork_server.py for how it differs from `sys.executable`, which this is without that server.
    """
    folder = os.environ.get(FORK_SERVER)
    return f"{folder}/{framework}" if folder and framework else sys.executable


def launch(ranks, *command, env=None, timeout=120, cwd=None):
    """Runs `roundel run -np ranks command...` to its end, and captures its output as text."""
    return subprocess.run(
        [LAUNCHER, "run", "-np", str(ranks), *map(str, command)],
        env=environment(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def under(starter, command, env=None):
    """A command line on which mpirun gives its ranks what `environment` adds, on every host."""
    # A wheel puts the aliases on the path by itself, and a checkout does not.
    paths = f"{environment()['PYTHONPATH']}:{Path(roundel.__file__).parent / 'aliases'}"
    variables = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **(env or {})}
    return [*starter, "env", *(f"{name}={value}" for name, value in variables.items()), *command]


def stop(launcher):
    """Gives a launcher the chance to end its ranks, which a killed mpirun would leave behind."""
    launcher.terminate()
    try:
        launcher.wait(15)
    except subprocess.TimeoutExpired:
        launcher.kill()
        launcher.wait()


def run_under(starter, script, env=None, timeout=120, framework=None):
    """Runs Python source on the ranks of an mpirun to its end, and captures the output as text."""
    command = under(starter, [python_with(framework), "-c", textwrap.dedent(script)], env)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as launcher:
        try:
            output, errors = launcher.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as late:
            raise AssertionError(f"no end after {timeout} s: {late.stdout} {late.stderr}") from None
        finally:
            stop(launcher)
    # Open MPI says this when it loses a harmless race with its own child.
    errors = re.sub(r".*Warning: setpgid\(.*\n", "", errors)
    return subprocess.CompletedProcess(command, launcher.returncode, output, errors)


class RankError(AssertionError):
    pass


class Job:
    """Ranks that stay up and run functions on request, so that many tests share one start-up.

    After a failure the ranks may be out of step, so the next `run` gets fresh ones.
    `starter` is a command, such as `Cluster.mpirun` gives, to use in place of `roundel run`.
    `framework` is for `python_with`.
    """

    # A function from a number of ranks to a starter, for jobs that name none.
    default_starter = None
    started: ClassVar = weakref.WeakSet()

    def __init__(self, ranks, env=None, timeout=120, framework=None, starter=None):
        self.ranks = ranks
        self._starter = starter
        self._env = env
        self._timeout = timeout
        self._python = python_with(framework)
        self._launcher = None
        self._connections = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        """Ends the ranks, which must exit cleanly. A later `run` gets fresh ones."""
        self._stop(force=False)

    def run(self, function, *args, **kwargs):
        """Calls the function on every rank, after `roundel.init()`. Returns the results by rank."""
        module = sys.modules.get(function.__module__)
        if module is not None and ROOT / "tests" in Path(module.__file__).parents:
            cloudpickle.register_pickle_by_value(module)
        request = cloudpickle.dumps((function, args, kwargs))
        try:
            if self._launcher is None:
                self._start()
            for connection in self._connections:
                connection.send_bytes(request)
            return self._collect()
        except BaseException:
            self._stop(force=True)
            raise

    def _start(self):
        Job.started.add(self)
        with tempfile.TemporaryDirectory() as folder, socket(AF_UNIX) as listener:
            address = f"{folder}/job"
            listener.bind(address)
            listener.listen(self.ranks)
            listener.settimeout(self._timeout)
            starter = self._starter or (Job.default_starter and Job.default_starter(self.ranks))
            command = [self._python, __file__, address]
            self._launcher = subprocess.Popen(
                under(starter, command, self._env)
                if starter
                else [LAUNCHER, "run", "-np", str(self.ranks), *command],
                env=environment(self._env),
                stdin=subprocess.DEVNULL,
            )
            accepted = [Connection(listener.accept()[0].detach()) for _ in range(self.ranks)]
        self._connections = sorted(accepted, key=Connection.recv)

    def _collect(self):
        deadline = time.monotonic() + self._timeout
        results = {}
        while waiting := [each for each in self._connections if each not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                late = [self._connections.index(each) for each in waiting]
                raise RankError(f"ranks {late} did not finish within {self._timeout} s")
            for connection in ready:
                rank = self._connections.index(connection)
                try:
                    succeeded, results[connection] = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    raise RankError(f"rank {rank} died; see the captured output") from None
                if not succeeded:
                    raise RankError(f"rank {rank} failed:\n{results[connection]}")
        return [results[each] for each in self._connections]

    def _stop(self, force):
        launcher, self._launcher = self._launcher, None
        if launcher is None:
            return
        try:
            for connection in self._connections:
                connection.close()
            if not force:
                assert launcher.wait(self._timeout) == 0, "the ranks did not exit cleanly"
        finally:
            stop(launcher)


def serve(address):
    connection = Client(address)
    variables = ("ROUNDEL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    connection.send(next(int(os.environ[name]) for name in variables if name in os.environ))
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            roundel.init()
            function, args, kwargs = pickle.loads(request)
            reply = cloudpickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


if __name__ == "__main__":
    serve(sys.argv[1])

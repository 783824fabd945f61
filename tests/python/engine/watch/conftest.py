"""`start_job` runs a script's ranks in every layout: by each launcher, on one host and on two.

To run a test in some of them: `@pytest.mark.parametrize("layout", ["run"], indirect=True)`.
"""

import contextlib
import re
import textwrap
from dataclasses import dataclass

import pytest

from harness import python_with, under
from launching import HOST, ROUNDEL, LoggedLaunch
from namespaces import Cluster, find_mpirun

# `say` writes a line in one piece, which an mpirun needs in order to keep it whole.
PRELUDE = """\
import os, signal, sys, threading, time
import numpy as np
import roundel
def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
"""


@dataclass(frozen=True)
class Layout:
    """On two hosts, the launcher and rank 0 are on a, and the other ranks on b."""

    supervised: bool  # By `roundel run`, and not by plain mpirun.
    mpi: str | None
    two_hosts: bool

    def host_of(self, rank):
        if self.mpi is None:
            return HOST
        return "b" if self.two_hosts and rank > 0 else "a"


LAYOUTS = {
    "run": Layout(supervised=True, mpi=None, two_hosts=False),
    "run-openmpi-hosts": Layout(supervised=True, mpi="openmpi", two_hosts=True),
    "run-mpich-hosts": Layout(supervised=True, mpi="mpich", two_hosts=True),
    "openmpi": Layout(supervised=False, mpi="openmpi", two_hosts=False),
    "mpich": Layout(supervised=False, mpi="mpich", two_hosts=False),
    "openmpi-hosts": Layout(supervised=False, mpi="openmpi", two_hosts=True),
    "mpich-hosts": Layout(supervised=False, mpi="mpich", two_hosts=True),
}


class RunningJob(LoggedLaunch):
    def wait_for(self, pattern, count=1):
        """Returns the matches of a regular expression in the output, once there are that many."""
        self.until(lambda: len(re.findall(pattern, self.output)) >= count)
        return re.findall(pattern, self.output)

    def finish(self):
        """Waits for the launcher, and returns its status."""
        return self.launcher.wait(self.timeout)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture
def start_job(layout, request, tmp_path):
    """Starts `PRELUDE` and then `script`, as the file job<N>.py in `tmp_path`, and in that folder.

    `flags` are for `roundel run`. A test that damages its hosts passes a `Cluster` of its own.
    """

    def command_for(program, ranks, env, flags, hosts: Cluster | None):
        run = [ROUNDEL, "run", "--no-prefix", "-np", ranks, *flags]
        if layout.mpi is None:
            return [*run, *program]
        hosts = hosts or request.getfixturevalue("cluster")
        slots = {"a": 1, "b": ranks - 1} if layout.two_hosts else {"a": ranks}
        mpirun = find_mpirun(layout.mpi)
        if not layout.supervised:
            return under(hosts.mpirun(layout.mpi, slots), program, env)
        listed = ",".join(f"{host}:{count}" for host, count in slots.items())
        # Each host believes the CPUs to be its own.
        settings = [f"ROUNDEL_MPIRUN={mpirun}", "OMPI_MCA_mpi_yield_when_idle=1"]
        return hosts.on("a", *settings, *run, "--no-bind", "-H", listed, *program)

    with contextlib.ExitStack() as stack:

        def start(script, ranks=3, env=None, flags=(), hosts=None, framework=None):
            env = {name: str(value) for name, value in (env or {}).items()}
            source = tmp_path / f"job{len(list(tmp_path.glob('job*.py')))}.py"
            source.write_text(PRELUDE + textwrap.dedent(script))
            command = command_for([python_with(framework), source], ranks, env, flags, hosts)
            job = RunningJob(command, tmp_path, env, source.with_suffix(".log"))
            stack.callback(job.close)
            return job

        yield start

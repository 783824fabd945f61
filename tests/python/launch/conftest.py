import contextlib
import os
import subprocess
from subprocess import DEVNULL, PIPE

import pytest

from launching import ROUNDEL, TIMEOUT, default_signals
from namespaces import find_mpirun


@pytest.fixture
def start(tmp_path):
    """Starts `roundel run` in an empty folder and a bare environment."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, env=None, launcher=(ROUNDEL, "run"), **options):
            defaults = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
            job = subprocess.Popen(
                [*launcher, *map(str, arguments)],
                cwd=tmp_path,
                env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), **(env or {})},
                bufsize=0,
                **{**defaults, "preexec_fn": default_signals, **options},
            )
            stack.enter_context(job)
            stack.callback(job.kill)
            return job

        yield start


@pytest.fixture
def run(start):
    def run(*arguments, status=0, **options):
        job = start(*arguments, **options)
        out, err = job.communicate(timeout=TIMEOUT)
        assert job.returncode == status, err
        return out, err

    return run


@pytest.fixture(params=["openmpi", "mpich", *os.environ.get("MORE_MPIRUNS", "").split()])
def mpirun(request):
    """Each mpirun's path. MORE_MPIRUNS adds others, such as Open MPI 5's or Intel MPI's."""
    return request.param if "/" in request.param else str(find_mpirun(request.param))


@pytest.fixture
def on_a(cluster, mpirun):
    """Options for `start` and `run`, with which the launcher runs on host a and drives `mpirun`."""
    return {"launcher": cluster.on("a", f"ROUNDEL_MPIRUN={mpirun}", ROUNDEL, "run")}

import contextlib
import itertools
import tempfile
from pathlib import Path

import pytest

from harness import LAUNCHER
from tests.python.elastic.support import Discovery, Launch


@pytest.fixture
def start(tmp_path):
    """Starts `roundel run`, or another `launcher`, in the test's folder."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        # Short, since an mpirun puts sockets there.
        temporary = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(*arguments, launcher=(LAUNCHER, "run"), env=None):
            log = tmp_path / f"launch{next(numbers)}.log"
            job = Launch([*launcher, *arguments], tmp_path, temporary, env or {}, log)
            stack.callback(job.close)
            return job

        yield start


@pytest.fixture
def discovery(tmp_path):
    return Discovery(tmp_path)

"""Hands the process over to one of the package's native programs."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_FOLDER = Path(__file__).parents[1] / "bin"


def become(program: str, *arguments: str) -> NoReturn:
    # Python ignores these at start-up, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.environ["ROUNDEL_PYTHON"] = sys.executable  # The [mpi] extra's mpirun lies beside it.
    try:
        os.execv(_FOLDER / program, [program, *arguments])
    except OSError as error:
        sys.exit(
            f"roundel: cannot run {_FOLDER / program}: {error.strerror}; reinstall the package"
        )

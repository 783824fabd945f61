"""Hands the process over to one of the bundled programs."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_PROGRAMS = Path(__file__).parents[1] / "bin"


def become(program: str, arguments: Sequence[str]) -> NoReturn:
    # Python ignores these at start-up, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if arguments and arguments[0] in ("run", "doctor", "predict"):
        os.environ["ROUNDEL_PYTHON"] = sys.executable  # The [mpi] extra's mpirun lies beside it.
    try:
        os.execv(_PROGRAMS / program, [program, *arguments])
    except OSError as error:
        problem = f"cannot run {_PROGRAMS / program}: {error.strerror}"
        print(f"roundel: {problem}; reinstall the package", file=sys.stderr)
        sys.exit(1)

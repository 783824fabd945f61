"""The `roundel` command: runs a recipe, or hands the process over to the bundled executable."""

import importlib
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_EXECUTABLE = Path(__file__).parent / "bin" / "roundel"


def main() -> NoReturn:
    arguments = sys.argv[1:]
    first = arguments[0] if arguments else None
    # Imported only now, so that the launcher never waits for a framework.
    if first in ("train", "eval", "predict", "benchmark", "list"):
        sys.exit(importlib.import_module("roundel.recipes.cli").main(arguments))
    if first == "resnet":
        sys.exit(importlib.import_module("roundel.recipes.resnet.cli").main(arguments[1:]))
    if first == "export":
        sys.exit(importlib.import_module("roundel.export.cli").main(arguments[1:]))
    _become_executable(arguments)


def horovodrun() -> NoReturn:
    _become_executable(["run", *sys.argv[1:]])


def _become_executable(arguments: list[str]) -> NoReturn:
    # Python ignores these at start-up, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if arguments[:1] in (["run"], ["doctor"]):
        os.environ["ROUNDEL_PYTHON"] = sys.executable  # The [mpi] extra's mpirun lies beside it.
    try:
        os.execv(_EXECUTABLE, ["roundel", *arguments])
    except OSError as error:
        sys.exit(f"roundel: cannot run {_EXECUTABLE}: {error.strerror}; reinstall the package")


if __name__ == "__main__":
    main()

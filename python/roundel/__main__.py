"""The `roundel` command: hands the process over to the bundled executable."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_EXECUTABLE = Path(__file__).parent / "bin" / "roundel"


def main() -> NoReturn:
    _become_executable(sys.argv[1:])


def horovodrun() -> NoReturn:
    _become_executable(["run", *sys.argv[1:]])


def _become_executable(arguments: list[str]) -> NoReturn:
    # Python ignores these at start-up, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(_EXECUTABLE, ["roundel", *arguments])
    except OSError as error:
        sys.exit(f"roundel: cannot run {_EXECUTABLE}: {error.strerror}; reinstall the package")


if __name__ == "__main__":
    main()

"""The `roundel` command: hands the process over to the bundled executable."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    executable = Path(__file__).parent / "bin" / "roundel"
    # Python ignores these at start-up, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(executable, ["roundel", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"roundel: cannot run {executable}: {error.strerror}; reinstall the package")


if __name__ == "__main__":
    main()

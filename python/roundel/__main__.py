"""The `roundel` command: runs a recipe, or hands the process over to the bundled executable."""

import importlib
import sys
from typing import NoReturn

from roundel._core.programs import become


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
    become("roundel", *arguments)


def horovodrun() -> NoReturn:
    become("roundel", "run", *sys.argv[1:])


if __name__ == "__main__":
    main()

"""Runs first in each Python that `roundel run` starts, since a script need not import Roundel.

That Python may be any, with or without Roundel, so this imports nothing that is slow or optional.
"""

import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120


def _install_guards() -> None:
    name = "_roundel_guards"
    guards = sys.modules[name] = ModuleType(name)
    SourceFileLoader(name, f"{_FOLDER}/../_core/guards.py").exec_module(guards)
    guards.install()


def _explain_keras_2_scripts() -> None:
    """For those that fail before `init()`, which is where Roundel begins to report exceptions."""
    show = sys.excepthook

    def hook(
        kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None"
    ) -> None:
        show(kind, error, trace)
        if "keras" not in sys.modules:
            return
        try:
            from roundel._core import diagnosis
        except ImportError:
            return
        diagnosis.report_early_exception(error)

    sys.excepthook = hook


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if sys.version_info >= (3, 10):  # noqa: UP036
    _install_guards()
    _explain_keras_2_scripts()
_run_the_one_that_this_hides()

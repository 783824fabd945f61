"""Horovod's names for Roundel's modules: `horovod.torch` is `roundel.torch`, and so on."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType

from roundel.runner import run

__all__ = ["run"]

# The release whose interface this is. Scripts compare it to decide which features they may use.
__version__ = "0.28.1"

_ALIASED = ("keras", "runner", "tensorflow", "torch")
_NOT_OFFERED = {"mxnet": "MXNet", "ray": "Ray", "spark": "Spark"}


class _AliasFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives each module a second name. A copy under that name would have state of its own."""

    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, rest = fullname.partition(".")
        if package != __name__:
            return None
        if rest in _NOT_OFFERED:
            message = (
                f"Roundel, which provides `horovod` here, does not support {_NOT_OFFERED[rest]}"
            )
            raise ModuleNotFoundError(message, name=fullname)
        if rest.partition(".")[0] not in _ALIASED:
            return None
        if importlib.util.find_spec(f"roundel.{rest}") is None:
            return None
        return importlib.machinery.ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        rest = module.__name__.partition(".")[2]
        sys.modules[module.__name__] = importlib.import_module(f"roundel.{rest}")


sys.meta_path.insert(0, _AliasFinder())
runner = importlib.import_module(f"{__name__}.runner")

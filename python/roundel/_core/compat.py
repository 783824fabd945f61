"""Checks that a framework still has the private names on which a feature relies.

Each adapter lists its features in its `_compat.py`. Without the check, a method that we override or
an attribute that we read with a default could be renamed, and results would change in silence.
"""

import functools
import importlib.metadata
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NoReturn

from roundel.errors import VersionMismatchError


class Feature:
    """Both tables map an owner, "module" or "module:Class", to names with spaces between them.

    `has` is for attributes of the owner. `uses` is for names that only its code shows: attributes
    of its instances, and those that it reads from our objects.
    """

    def __init__(
        self, name: str, has: Mapping[str, str] | None = None, uses: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.has = has or {}
        self.uses = uses or {}

    @functools.cached_property
    def missing(self) -> list[tuple[str, str]]:
        """Pairs of an owner and a name."""
        return [
            (owner, name)
            for table, is_there in ((self.has, hasattr), (self.uses, _is_in_code))
            for owner, names in table.items()
            for name in names.split()
            if (found := _find(owner)) is None or not is_there(found, name)
        ]

    def require(self) -> None:
        if self.missing:
            self._refuse(*self.missing[0])

    def get(self, path: str) -> Any:
        """A "module" or "module:name" to bind on import. If it is gone, any use of it raises."""
        found = _find(path)
        return _Absent(self, path) if found is None else found

    def _refuse(self, owner: str, name: str) -> NoReturn:
        # TensorFlow, for one, passes on classes of Keras.
        package = (getattr(_find(owner), "__module__", None) or owner).split(":")[0].split(".")[0]
        version = getattr(sys.modules.get(package), "__version__", None)
        raise VersionMismatchError(
            f"{self.name} needs the private name {name} of {owner.replace(':', '.')}, which "
            f"{package} {version or importlib.metadata.version(package)} does not have; upgrade "
            f"Roundel, or install another version of {package}"
        )


class _Absent:
    def __init__(self, feature: Feature, path: str) -> None:
        self._feature = feature
        self._owner, _, self._name = path.rpartition(":" if ":" in path else ".")

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        self._feature._refuse(self._owner, self._name)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Tools look into every value of a module.
            raise AttributeError(name)
        self()


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path if ":" in path else f"{path}:")
    except (ImportError, AttributeError):
        return None


def _is_in_code(owner: Any, name: str) -> bool:
    """Of the modules that define the owner, and if it is a class, its bases."""
    parts = [owner]
    for base in getattr(owner, "__mro__", ()):
        # A class may pose as a member of a public package. Its methods do not.
        parts += [base, *filter(inspect.isfunction, vars(base).values())]
    modules = dict.fromkeys(x.__name__ if inspect.ismodule(x) else x.__module__ for x in parts)
    return any(name in _names_in_module(each) for each in modules)


@functools.cache
def _names_in_module(module: str) -> frozenset[str]:
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec is None or spec.name.startswith("roundel.") or not hasattr(spec.loader, "get_code"):
        return frozenset()
    code = spec.loader.get_code(spec.name)
    return frozenset(_names_in(code) if code else ())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames, *code.co_cellvars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant

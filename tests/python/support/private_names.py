"""Makes a framework lose private names, as a later version might."""

import importlib
import importlib.metadata
import re
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType

import pytest

from roundel._core.compat import Feature
from roundel.errors import VersionMismatchError


def rename(package, names):
    """Throughout the package's code, so that it goes on working. Comes before its import."""
    new = {name: f"{name}_renamed" for name in names.split()}

    def renamed(value):
        if isinstance(value, CodeType):
            fields = "co_names", "co_consts", "co_varnames", "co_cellvars", "co_freevars"
            return value.replace(**{each: renamed(getattr(value, each)) for each in fields})
        if isinstance(value, tuple):
            return tuple(map(renamed, value))
        return new.get(value, value) if isinstance(value, str) else value

    get_code = SourceFileLoader.get_code

    def get_renamed_code(loader, module):
        code = get_code(loader, module)
        return renamed(code) if module.partition(".")[0] == package else code

    SourceFileLoader.get_code = get_renamed_code


def refusal(feature, name, package):
    """Expects the error that names all three, with the version."""
    version = getattr(importlib.import_module(package), "__version__", None)
    version = re.escape(version or importlib.metadata.version(package))
    message = rf"{feature}.* needs the private name {name} of .*, which {package} {version} does"
    return pytest.raises(VersionMismatchError, match=message)


def missing_in(adapter, *only):
    """By feature, the listed names that the installed framework lacks."""
    listed = vars(importlib.import_module(f"roundel.{adapter}._compat"))
    features = [listed[each] for each in only or listed if isinstance(listed[each], Feature)]
    assert features
    return {each.name: each.missing for each in features if each.missing}


def unlisted_overrides(adapter):
    """The private methods of a framework that the adapter's loaded classes replace, unlisted."""
    listing = importlib.import_module(f"roundel.{adapter}._compat")
    features = [each for each in vars(listing).values() if isinstance(each, Feature)]
    lines = [line for each in features for line in (*each.has.values(), *each.uses.values())]
    names = " ".join([*lines, *listing.UNCHECKED]).split()
    classes, waiting = set(), [object]
    while waiting:
        found = set(type.__subclasses__(waiting.pop())) - classes
        classes |= found
        waiting += found
    own = [each for each in classes if str(each.__module__).startswith(f"roundel.{adapter}.")]
    assert own
    return {
        f"{each.__name__}.{name}"
        for each in own
        for name, value in vars(each).items()
        if re.match("_[a-z]", name) and name not in names
        if isinstance(value, FunctionType | property | staticmethod | classmethod)
        for base in each.__mro__
        if base.__module__.startswith(("torch", "tensorflow", "keras", "tf_keras", "jax"))
        if name in vars(base)
    }

"""Distributed training on a C++ engine. This module has the collectives on NumPy arrays."""

from pathlib import Path

from roundel import _native
from roundel._core.collectives import *
from roundel._core.objects import *
from roundel._core.replicas import *
from roundel.basics import *
from roundel.errors import *
from roundel.runner import run as run

__version__ = _native.version()


def cmake_prefix() -> str:
    """The CMAKE_PREFIX_PATH entry with which `find_package(roundel)` finds this package."""
    return str(Path(__file__).parent)

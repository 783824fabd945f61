"""Sharing a process with mpi4py, which must use the same MPI as the engine and its launcher."""

import atexit
import contextlib
import functools
import importlib.abc
import importlib.machinery
import operator
import sys
import warnings
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

from roundel import _native
from roundel._core.guards import MPI4PY_HAS_NO_WORLD
from roundel.errors import UsageError

_MODULE = "mpi4py.MPI"


def is_communicator(value: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(value, module.Comm)


def launcher_ranks(comm: Any) -> list[int]:
    """The launcher's numbers for a communicator's ranks or for a list of ranks, in their order."""
    if not is_communicator(comm):
        try:
            return [operator.index(rank) for rank in comm]
        except TypeError:
            raise UsageError(
                f"expected a list of ranks or an mpi4py communicator, not {comm!r}"
            ) from None
    if _is_blind():
        raise UsageError(MPI4PY_HAS_NO_WORLD)
    if not comm or comm.Is_inter():
        raise UsageError("the communicator must be an intracommunicator that holds this rank")
    if _native.mpi_launched():
        _native.start_mpi()  # Refuses an MPI that disagrees with the launcher.
    group, world = comm.Get_group(), sys.modules[_MODULE].COMM_WORLD.Get_group()
    try:
        ranks: Iterable[int] = group.Translate_ranks(range(comm.Get_size()), world)
        return list(ranks)
    finally:
        group.Free()
        world.Free()


def prepare_for_init() -> None:
    """Does for an mpi4py that is already imported what `_Preparer` does for a later one."""
    if _MODULE not in sys.modules:
        return
    if _is_blind():
        warnings.warn(MPI4PY_HAS_NO_WORLD, RuntimeWarning, stacklevel=3)
    elif _native.mpi_launched() and not sys.modules[_MODULE].Is_finalized():
        _native.start_mpi()
        _extend_finalize(sys.modules[_MODULE])


@functools.cache
def _extend_finalize(module: Any) -> None:
    finalize = module.Finalize

    @functools.wraps(finalize)
    def leave_and_finalize() -> None:
        _native.leave_mpi()
        finalize()

    module.Finalize = leave_and_finalize


@atexit.register
def _leave_before_mpi4py_finalizes() -> None:
    """Runs after `shutdown`, which is registered later, and before mpi4py ends MPI."""
    if _MODULE in sys.modules:
        _native.leave_mpi()


def _is_blind() -> bool:
    return not _native.mpi_launched() and (_native.known_launcher_size() or 1) > 1


class _Preparer(importlib.abc.MetaPathFinder):
    """Finds nothing, but acts just before mpi4py chooses and starts an MPI."""

    def __init__(self) -> None:
        self.joined = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != _MODULE:
            return None
        if _is_blind():
            if self.joined:
                warnings.warn(MPI4PY_HAS_NO_WORLD, RuntimeWarning, stacklevel=2)
        elif _native.mpi_launched():
            # mpi4py's wheels take an MPI that is loaded, and otherwise the first that they find.
            with contextlib.suppress(UsageError):
                _native.load_mpi()
            # Scripts tell mpi4py to leave the start to `init`, which on one host needs no MPI.
            if self.joined and not sys.modules["mpi4py"].rc.initialize:
                _native.start_mpi()
        return None


preparer = _Preparer()
sys.meta_path.insert(0, preparer)

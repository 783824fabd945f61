"""What the adapters share to check replicas as they train; see include/roundel/replicas.h."""

import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from roundel import _native
from roundel._core.collectives import barrier
from roundel._native import SKETCH_COLUMNS, SKETCH_PROJECTIONS, ReplicaCheck
from roundel.process_sets import ProcessSet

#: The types of weights that can be sketched.
FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
#: About how many elements a device sketches at a time, which bounds its temporary memory.
_CHUNK = 1 << 22


class Variable(NamedTuple):
    dtype: str
    elements: int
    name: str


class Manifest:
    """The variables that a report covers."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self.variables = tuple(variables)

    @functools.cached_property
    def model(self) -> int:
        return model_number(each.elements for each in self.variables)

    @functools.cached_property
    def block(self) -> int:
        return _native.sketch_block(sum(each.elements for each in self.variables))

    @property
    def chunk(self) -> int:
        """Whole blocks."""
        return max(_CHUNK // self.block, 1) * self.block

    @functools.cached_property
    def text(self) -> str:
        lines = (f"{dtype} {n} {' '.join(name.splitlines())}" for dtype, n, name in self.variables)
        return "\n".join(lines)


def model_number(sizes: Iterable[int]) -> int:
    """Names have no part in it, because ranks need not agree on those."""
    return zlib.crc32(np.fromiter(sizes, np.int64).tobytes()) >> 1


@functools.lru_cache(maxsize=16)
def coefficients_for(block: int) -> Any:
    return np.array(_native.sketch_coefficients(block), np.float32)


def sketch_on_device(xp: Any, values: Any, block: int, coefficients: Any) -> Any:
    """Does what the native `sketch` does, for whole blocks of float32, with the functions of `xp`.

    It has no matrix product, for which a GPU would round its factors to fewer bits.
    """
    split = SKETCH_PROJECTIONS * SKETCH_COLUMNS
    of_columns = xp.reshape(coefficients[:split], (SKETCH_PROJECTIONS, SKETCH_COLUMNS))
    rows = xp.reshape(values, (-1, block // SKETCH_COLUMNS, SKETCH_COLUMNS))
    sums = xp.sum(rows * coefficients[split:][:, None], 1)
    projections = xp.sum(sums[:, None] * of_columns, 2)
    norms = xp.sqrt(xp.sum(rows * rows, (1, 2)))
    return xp.concatenate([projections, norms[:, None]], 1)


def compare_in_full(process_set: ProcessSet, report: Callable[[ReplicaCheck, int], None]) -> None:
    """Waits for all members, and raises on each if what they `report` with the ticket differs."""
    check = _native.replica_check(process_set.group)
    if check:
        report(check, ReplicaCheck.LAST_TICKET)
    if process_set.included():
        barrier(process_set=process_set)  # Also with the check off, as it may be on one rank only.
    if check:
        check.conclude()

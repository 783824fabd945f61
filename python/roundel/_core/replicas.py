"""Checks that every rank holds the same model."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from roundel._core.objects import allgather_object
from roundel.errors import MismatchError
from roundel.process_sets import ProcessSet, global_process_set

__all__ = ["check_replicas"]


class _Fingerprint(NamedTuple):
    name: str
    layout: str
    digest: str

    def __str__(self) -> str:
        return f"{self.name!r} ({self.layout}, SHA-256 {self.digest[:12]})"


def _fingerprint(name: str, value: ArrayLike) -> _Fingerprint:
    array = np.asarray(value)
    # An array of objects holds their addresses, which mean nothing on another rank.
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    layout = f"{array.dtype}{list(array.shape)}"
    return _Fingerprint(name, layout, hashlib.sha256(content).hexdigest())


def check_replicas(
    named_arrays: Mapping[str, ArrayLike] | Iterable[tuple[str, ArrayLike]],
    process_set: ProcessSet = global_process_set,
) -> None:
    """Raises MismatchError on every member, naming the first array whose bits differ anywhere."""
    pairs = named_arrays.items() if isinstance(named_arrays, Mapping) else named_arrays
    own = [_fingerprint(name, value) for name, value in pairs]
    check_alike(own, "replicas", "arrays", process_set)


def check_alike(items: Sequence[object], whole: str, parts: str, process_set: ProcessSet) -> None:
    """Raises MismatchError on every member, showing the first of the items that differs anywhere.

    The message calls the ranks' lists `whole`, and their items `parts`.
    """
    ranks = process_set.ranks
    lists = allgather_object(items, f"roundel.check_{whole}", process_set)
    for copies in zip_longest(*lists, fillvalue=f"no more {parts}"):
        for rank, copy in zip(ranks, copies, strict=True):
            if copy != copies[0]:
                raise MismatchError(
                    f"the {whole} differ: rank {ranks[0]} has {copies[0]}, rank {rank} has {copy}"
                )

"""Checks that every rank holds the same model."""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from roundel.errors import MismatchError
from roundel.objects import allgather_object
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
    ranks = process_set.ranks
    for copies in zip_longest(*allgather_object(own, "roundel.check_replicas", process_set)):
        for rank, copy in zip(ranks, copies, strict=True):
            if copy != copies[0]:
                raise MismatchError(
                    f"the replicas differ: rank {ranks[0]} has {copies[0] or 'no more arrays'}, "
                    f"rank {rank} has {copy or 'no more arrays'}"
                )

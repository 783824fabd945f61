"""Unchangeable copies of Python values, which can be stored or sent as they are."""

import io
import itertools
import pickle
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from roundel._core.collectives import broadcast_
from roundel._core.objects import broadcast_object
from roundel._core.runtime import rank, size

#: A pickle, and then the memory of each array in it, which is thus copied only once.
Snapshot = list[bytes]
Reducers = Mapping[type, Callable[[Any], Any]]


def freeze(value: object, reducers: Reducers | None = None) -> Snapshot:
    """`reducers` say how to pickle certain types."""
    # cloudpickle would copy the script's classes, and a restored object be no instance of them.
    try:
        return _freeze(pickle.Pickler, value, reducers)
    except (pickle.PicklingError, AttributeError, TypeError):
        return _freeze(cloudpickle.CloudPickler, value, reducers)


def _freeze(kind: Any, value: object, reducers: Reducers | None) -> Snapshot:
    outline = io.BytesIO()
    arrays: list[bytes] = []
    pickler = kind(outline, 5, buffer_callback=lambda each: arrays.append(each.raw().tobytes()))
    if reducers:
        pickler.dispatch_table = ChainMap(dict(reducers), cloudpickle.CloudPickler.dispatch_table)
    pickler.dump(value)
    return [outline.getvalue(), *arrays]


def thaw(snapshot: Snapshot) -> Any:
    """A new copy each time."""
    return pickle.loads(snapshot[0], buffers=map(bytearray, snapshot[1:]))


def cut(whole: Any, sizes: Sequence[int]) -> list[bytes]:
    view = memoryview(whole)
    ends = itertools.accumulate(sizes)
    return [view[end - length : end].tobytes() for end, length in zip(ends, sizes, strict=True)]


def broadcast_parts(whole: bytearray, sizes: Sequence[int], root: int) -> list[bytes]:
    """Returns the parts of the root's `whole`, which have its `sizes`."""
    name = "roundel.elastic.state"
    sizes = broadcast_object(sizes, root, name)
    whole = whole if rank() == root else bytearray(sum(sizes))
    broadcast_(np.frombuffer(whole, np.uint8), root, name)
    return cut(whole, sizes)


def broadcast_snapshot(snapshot: Snapshot) -> Snapshot:
    """Returns rank 0's."""
    if size() == 1:
        return snapshot
    own = snapshot if rank() == 0 else []
    return broadcast_parts(bytearray().join(own), [len(part) for part in own], 0)

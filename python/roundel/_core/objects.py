"""Collectives on Python objects, which travel pickled. Use them only among trusted ranks."""

import pickle
from typing import Any

import cloudpickle
import numpy as np

from roundel._core.collectives import Array, broadcast, broadcast_, grouped_allgather
from roundel._native import Collective
from roundel.process_sets import ProcessSet, global_process_set

__all__ = ["allgather_object", "broadcast_object"]


def _pickled(
    obj: object, collective: Collective, name: str | None, process_set: ProcessSet
) -> Array:
    """If pickling fails, the members who wait in `collective` get an error too."""
    try:
        return np.frombuffer(bytearray(cloudpickle.dumps(obj)), np.uint8)
    except Exception as error:
        process_set.group.decline(collective, name or "", f"cannot pickle its object: {error!r}")
        raise


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's object: on the root the object itself, elsewhere a copy."""
    if global_process_set.group.rank == root_rank:
        payload = _pickled(obj, Collective.BROADCAST, name, process_set)
        broadcast(np.int64(payload.size), root_rank, name, process_set)
        broadcast_(payload, root_rank, name, process_set)
        return obj
    payload = np.empty(broadcast(np.int64(0), root_rank, name, process_set).item(), np.uint8)
    return pickle.loads(broadcast_(payload, root_rank, name, process_set).data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns every member's object, in rank order."""
    payload = _pickled(obj, Collective.ALLGATHER, name, process_set)
    sizes, payloads = grouped_allgather([np.array([payload.size]), payload], name, process_set)
    return [pickle.loads(part.data) for part in np.split(payloads, np.cumsum(sizes[:-1]))]

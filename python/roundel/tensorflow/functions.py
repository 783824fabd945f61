"""Sends variables and Python objects between ranks."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

import roundel
from roundel._core import replicas
from roundel.basics import ProcessSet, global_process_set
from roundel.sharded_tables import refuse_to_broadcast_shards
from roundel.tensorflow._normalization import applying_statistics
from roundel.tensorflow._ops import no_autograph
from roundel.tensorflow.collectives import broadcast_


@no_autograph
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> tf.Operation | None:
    """Gives the variables the values of `root_rank`. In a TF1 graph, returns the op that does so.

    Both settings of `inplace` update the variables themselves.
    """
    variables = list(variables)
    refuse_to_broadcast_shards(variables)
    with applying_statistics(variables):
        values = broadcast_(variables, root_rank, process_set=process_set)
    return None if tf.compat.v1.executing_eagerly_outside_functions() else tf.group(values)


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    """Returns an op that broadcasts all global variables of a TF1 graph."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "eager mode has no global variables: use broadcast_variables(variables, root_rank)"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook:
    """Refused: Roundel has no hooks for TF1 sessions and estimators."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        raise NotImplementedError(
            "BroadcastGlobalVariablesHook, a TF1 hook, is not supported: run the op of "
            "broadcast_global_variables(root_rank) in the session, or call broadcast_variables"
        )


def check_replicas(variables: Iterable[Any], process_set: ProcessSet = global_process_set) -> None:
    """Raises on every member if the ranks' bits differ, naming the first variable where they do."""
    named = ((getattr(each, "path", each.name), each.numpy()) for each in variables)
    replicas.check_replicas(named, process_set)


def _note_unused(session: Any) -> None:
    if session is not None:
        warnings.warn("session has no effect: objects travel outside the graph", stacklevel=3)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the picklable object that `root_rank` passed."""
    _note_unused(session)
    return roundel.broadcast_object(obj, root_rank=root_rank, name=name, process_set=process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Returns `broadcast_object` as a function of the object alone."""
    _note_unused(session)
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Returns the picklable objects of all members, in rank order."""
    _note_unused(session)
    return roundel.allgather_object(obj, name=name, process_set=process_set)

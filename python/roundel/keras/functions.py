"""Collectives on values and models, for use between training steps."""

from typing import Any

import keras

import roundel
from roundel.basics import Average, ProcessSet, global_process_set
from roundel.keras._backend import Compression, collectives
from roundel.keras._reduction import optimizers_of


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    """Reduces a number, array or tensor over the ranks; op is Average by default."""
    return collectives.allreduce(
        value,
        average=average,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        name=name,
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """Concatenates the ranks' values on axis 0."""
    return collectives.allgather(value, name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns the value of `root_rank`."""
    return collectives.broadcast(value, root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Reduces over the ranks, and returns this rank's share of the rows."""
    return collectives.reducescatter(value, name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """Refuses, because only TF1 graphs have global variables."""
    raise RuntimeError(
        "Keras 3 has no global variables: "
        f"use callbacks.BroadcastGlobalVariablesCallback({root_rank})"
    )


def check_replicas(model: keras.Model, process_set: ProcessSet = global_process_set) -> None:
    """Raises `MismatchError` on all ranks, naming the variable, unless they hold the same bits in
    the model's trainable weights and its optimizers' state.

    Other weights, such as the statistics of batch normalisation, follow each rank's own data.
    """
    state = [variable for each in optimizers_of(model) for variable in each.variables]
    arrays = [(each.path, each.numpy()) for each in model.trainable_weights + state]
    roundel.check_replicas(arrays, process_set=process_set)

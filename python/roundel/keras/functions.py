"""Collectives on values and models, for use between training steps."""

import itertools
from typing import Any

import roundel
from roundel.basics import Average, ProcessSet, global_process_set
from roundel.keras._backend import backend, dialect
from roundel.keras._preprocessing import learnt_arrays
from roundel.keras._reduction import optimizers_of
from roundel.keras._replicas import (
    batch_statistics,
    layers_of,
    optimizer_state,
    weights_of,
    without,
)
from roundel.keras._version import IS_KERAS_3, keras
from roundel.keras.optimizer import Compression
from roundel.options import resolve_op
from roundel.sharded_tables import is_shard

__all__ = [
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "check_replicas",
    "join",
    "reducescatter",
]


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
    return backend.on_value(
        "allreduce",
        value,
        name=name,
        op=resolve_op(average, op),
        compression=compression,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """Concatenates the ranks' values on axis 0."""
    return backend.on_value("allgather", value, name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns the value of `root_rank`."""
    return backend.on_value("broadcast", value, root_rank=root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Reduces over the ranks, and returns this rank's share of the rows."""
    return backend.on_value("reducescatter", value, name=name, op=op)


def join(*, process_set: ProcessSet = global_process_set) -> int:
    """Says that this rank has run out of work, and adds nothing to the others' allreduces until
    all have joined. Returns the rank that joined last."""
    return backend.join(process_set=process_set)


def broadcast_global_variables(root_rank: int) -> None:
    """Broadcasts all variables of Keras 2's session. Only TF1 graphs have global variables."""
    if IS_KERAS_3 or backend.is_eager():
        raise RuntimeError(
            "only TF1 graphs have global variables: "
            f"use callbacks.BroadcastGlobalVariablesCallback({root_rank})"
        )
    keras.backend.batch_get_value([backend.collectives.broadcast_global_variables(root_rank)])


def check_replicas(model: Any, process_set: ProcessSet = global_process_set) -> None:
    """Raises `MismatchError` on all ranks, naming the variable, unless they hold the same bits in
    the model's trainable and frozen weights, its optimizers' state, and the statistics and
    vocabularies of its preprocessing layers.

    Other weights, such as the statistics of batch normalisation, may follow each rank's own data.
    """
    weights = list(model.trainable_weights)
    frozen = [each for layer in layers_of(model) if not layer.trainable for each in layer.weights]
    frozen = without(weights_of(model), without(weights_of(model), frozen))
    frozen = [each for each in without(frozen, batch_statistics(model)) if not is_shard(each)]
    variables = weights + frozen + optimizer_state(optimizers_of(model), weights)
    learnt = learnt_arrays(model)
    # Keras numbers the layers that a process makes, so a variable's name may differ by rank.
    own = [dialect.name_of(each) for each in variables] + [name for name, _ in learnt]
    names = roundel.broadcast_object(own, process_set.ranks[0], process_set=process_set)
    values = itertools.chain(map(dialect.read, variables), (array for _, array in learnt))
    arrays = zip(names + own[len(names) :], values, strict=False)
    roundel.check_replicas(arrays, process_set=process_set)

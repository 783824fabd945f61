"""Finds the variables that ranks should hold in common, and sends them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import roundel
from roundel.basics import ProcessSet, global_process_set, rank
from roundel.keras._backend import dialect
from roundel.keras._reduction import Reduction


def optimizer_state(
    optimizers: Sequence[Any], weights: Sequence[Any], local: Sequence[Any] = ()
) -> list[Any]:
    """Leaves out the state for `local` weights, and the gradients that this rank has summed."""
    state = []
    for optimizer in optimizers:
        reduction = Reduction.of(optimizer)
        accumulator = reduction.accumulator if reduction else None
        own = set(map(id, accumulator.variables)) if accumulator else set()
        state += [v for v in dialect.state_of(optimizer, weights, local) if id(v) not in own]
        state += [accumulator.passes] if accumulator else []
    return state


def shared_variables(
    optimizers: Sequence[Any], weights: Sequence[Any], local: Sequence[Any]
) -> list[Any]:
    """The `weights` that are not `local`, and the optimizers' state."""
    weights = list(filter(dialect.is_variable, weights))  # Keras 2 lists lookup tables too.
    skipped = set(map(id, local))
    everything = weights + optimizer_state(optimizers, weights, local)
    return [each for each in everything if id(each) not in skipped]


def broadcast_variables(
    variables: Sequence[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    arrays = [dialect.read(variable) for variable in variables]
    # As bytes, any type can travel. The added axis lets the engine still compare the shapes.
    raw = [np.ascontiguousarray(array[..., np.newaxis]).view(np.uint8) for array in arrays]
    received = roundel.grouped_broadcast(raw, root_rank, "roundel.keras.variables", process_set)
    if rank() != root_rank:
        for variable, array, data in zip(variables, arrays, received, strict=True):
            dialect.write(variable, data.view(array.dtype).reshape(array.shape))

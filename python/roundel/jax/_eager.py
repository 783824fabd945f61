"""Runs a collective at once, on the host. Nothing is compiled, and errors keep their types."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from roundel._core.collectives import Array
from roundel._native import Form, call
from roundel.errors import MismatchError
from roundel.jax import _platforms
from roundel.jax._operation import DEFAULT_NAME, Kind, Operation, Rows, collective_of
from roundel.jax._ordering import synchronize
from roundel.process_sets import ProcessSet


@contextlib.contextmanager
def declining(kind: Kind, name: object, process_set: ProcessSet) -> Iterator[str]:
    """Gives the name to use. If the block fails, the other members get an error and do not wait."""
    group = process_set.group
    resolved = name if isinstance(name, str) and name else DEFAULT_NAME
    try:
        yield resolved
    except Exception as error:
        try:
            synchronize()
        finally:
            group.decline(collective_of(kind), resolved, str(error))
        raise


def _take_turn(operation: Operation, arrays: Sequence[Any]) -> list[Array]:
    """Waits for the compiled collectives, and returns the arrays in host memory."""
    with declining(operation.kind, operation.name, operation.process_set):
        synchronize()
        return [np.asarray(array) for array in arrays]


def _call(operation: Operation, inputs: Sequence[Array], **form: Any) -> Any:
    """Returns what the NumPy form does."""
    return call(
        operation.process_set.group,
        Form(collective_of(operation.kind), grouped=True, **form),
        inputs,
        operation.name,
        operation.op,
        operation.prescale,
        operation.postscale,
        operation.compression,
        operation.root,
        operation.splits or None,
    )


def exchange_rows(kind: Kind, name: str, process_set: ProcessSet, own: Rows) -> Rows:
    """An allgather or alltoall of row counts: tells how many rows each member will send here."""
    operation = Operation(kind, name, process_set)
    counts = _call(operation, _take_turn(operation, own))
    return tuple(tuple(each.tolist()) for each in counts)


def place_like(result: Array, model: Any) -> Any:
    """Puts a result on the devices that its input was committed to."""
    stays = (
        isinstance(model, jax.Array)
        and model.committed
        and (result.shape == model.shape or len(model.devices()) == 1)
    )
    return jax.device_put(result, model.sharding if stays else None)


def _verify(operation: Operation, received: Sequence[Array]) -> None:
    for index, (expected, actual) in enumerate(zip(operation.received, received, strict=True)):
        if list(expected) != actual.tolist():
            raise MismatchError(
                f"{operation.kind} {operation.name!r}: tensor {index} was to receive "
                f"{list(expected)} rows from the ranks {operation.process_set.ranks}, "
                f"but they sent {actual.tolist()}"
            )


def run_on_host(*arrays: Array, operation: Operation, staged: bool = False) -> list[Array]:
    """With `staged`, it pairs with calls that other ranks have compiled for a GPU."""
    if operation.kind in ("allgather", "alltoall") and arrays:
        results, received = _call(operation, arrays, counts_rows=True, staged=staged)
        _verify(operation, received)
    else:
        results = _call(operation, arrays, staged=staged) or []
    group = operation.process_set.group
    if operation.kind == "reduce" and group.ranks[group.rank] != operation.root:
        return [np.zeros_like(result) for result in results]
    return list(results)


def run(*arrays: Any, operation: Operation) -> list[Any]:
    staged = _platforms.would_compile_for_cuda(arrays)
    results = run_on_host(*_take_turn(operation, arrays), operation=operation, staged=staged)
    return [place_like(result, array) for result, array in zip(results, arrays, strict=True)]

"""Collectives on fp32 arrays. Building a workload runs it once and checks the result."""

from __future__ import annotations

import math
from importlib import import_module

import numpy as np

from workloads.libraries import Array, Library
from workloads.resnet import gradient_shapes
from workloads.workload import Workload

# Inputs are small whole multiples of a tiny power of two. Their sums are exact in any order, and
# they can double DOUBLINGS times before they overflow. The period is prime, so a misplaced chunk
# shows.
UNIT = 2.0**-126
DOUBLINGS = 230
PERIOD = 4099


def pattern(rank: int) -> Array:
    return ((np.arange(PERIOD) + 1 + rank) * UNIT).astype(np.float32)


def summed_pattern(size: int) -> Array:
    return np.asarray(np.sum([pattern(rank) for rank in range(size)], axis=0), np.float32)


def _periods(array: Array) -> tuple[Array, Array]:
    """Views of the whole periods, as rows, and of the rest. They spare a temporary copy."""
    flat = array.reshape(-1)
    whole = flat.size - flat.size % PERIOD
    return flat[:whole].reshape(-1, PERIOD), flat[whole:]


def fill(array: Array, period: Array) -> Array:
    rows, rest = _periods(array)
    rows[:] = period
    rest[:] = period[: rest.size]
    return array


def tiled(count: int, period: Array) -> Array:
    return fill(np.empty(count, np.float32), period)


def check_tiled(array: Array, period: Array) -> None:
    rows, rest = _periods(array)
    if not ((rows == period).all() and (rest == period[: rest.size]).all()):
        raise RuntimeError("the result is wrong")


def _summing(library: Library, arrays: list[Array]) -> Workload:
    own, total = pattern(library.rank), summed_pattern(library.size)
    workload = Workload(
        library.allreduce(arrays[0]) if len(arrays) == 1 else library.grouped_allreduce(arrays),
        payload_bytes=sum(array.nbytes for array in arrays),
        refill=lambda: [fill(array, own) for array in arrays],
        lifetime=int(DOUBLINGS / math.log2(library.size)),
    )
    workload.refill()
    workload.call()
    for array in arrays:
        check_tiled(array, total)
    return workload


def allreduce(library: Library, nbytes: int) -> Workload:
    return _summing(library, [np.empty(nbytes // 4, np.float32)])


def mean(library: Library, nbytes: int, compression: str = "none") -> Workload:
    """Roundel's allreduce of an array, whatever its framework, with values that fp16 can hold."""
    roundel = import_module("roundel")
    compressor = getattr(roundel.Compression, compression)
    period = np.arange(PERIOD, dtype=np.float32) % 251
    array = tiled(nbytes // 4, period + 2 * library.rank)
    workload = Workload(lambda: roundel.allreduce_(array, compression=compressor), nbytes)
    workload.call()
    check_tiled(array, period + library.size - 1)
    return workload


def resnet50(library: Library, flat: bool) -> Workload:
    shapes = gradient_shapes()
    if flat:
        return allreduce(library, 4 * sum(map(math.prod, shapes)))
    return _summing(library, [np.empty(shape, np.float32) for shape in shapes])


def local_add(library: Library, nbytes: int) -> Workload:
    """`a += b`, with no communication."""
    a, b = tiled(nbytes // 4, pattern(0)), tiled(nbytes // 4, pattern(1))
    workload = Workload(lambda: np.add(a, b, a), nbytes)
    workload.call()
    check_tiled(a, summed_pattern(2))
    return workload


def exchange(library: Library, collective: str, nbytes: int) -> Workload:
    """One of the other collectives, with `nbytes` of input a rank, less what does not divide."""
    rank, size = library.rank, library.size
    share = max(1, nbytes // 4 // size)
    array = tiled(share * size, pattern(rank))
    call = getattr(library, collective)(array)
    result = call()

    inputs = np.stack([tiled(array.size, pattern(peer)) for peer in range(size)])
    shares = inputs[:, rank * share : (rank + 1) * share]
    expected = {
        "allreduce_anew": inputs.sum(axis=0),
        "broadcast": inputs[0],
        "allgather": inputs.ravel(),
        "alltoall": shares.ravel(),
        "reducescatter": shares.sum(axis=0),
    }
    if not np.array_equal(array if collective == "broadcast" else result, expected[collective]):
        raise RuntimeError("the result is wrong")
    return Workload(call, array.nbytes)

"""The collectives on NumPy arrays, with the signatures that Horovod gives them for PyTorch.

Each comes in several forms, which differ only in flags that the engine interprets:

    grouped_<name>   takes and returns a list, and is one operation over all of it;
    <name>_async     returns a `Handle` at once; the arrays must be left alone until it is done;
    <name>_          overwrites its input, and returns it.

Those that return one new array take `out`, a row-major array of the result's shape and type, to
write it to instead.

Operations pair up across ranks by `name`, and those without one in the order of the calls.
"""

# What `call` returns depends on its form, which the annotations here spell out.
# mypy: disable-error-code="no-any-return"

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray

from roundel._native import Collective, Form, Handle, call
from roundel.options import Average, Compression, Compressor, resolve_op
from roundel.process_sets import ProcessSet, global_process_set

__all__ = [
    "Handle",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "barrier_async",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_alltoall",
    "grouped_alltoall_async",
    "grouped_broadcast",
    "grouped_broadcast_",
    "grouped_broadcast_async",
    "grouped_broadcast_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "join_async",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "synchronize",
]

Array = NDArray[Any]
Splits = Sequence[int] | Array

_ALLREDUCE = Form(Collective.ALLREDUCE)
_ALLREDUCE_IN_PLACE = Form(Collective.ALLREDUCE, in_place=True)
_ALLREDUCE_ASYNC = Form(Collective.ALLREDUCE, blocking=False)
_ALLREDUCE_ASYNC_IN_PLACE = Form(Collective.ALLREDUCE, in_place=True, blocking=False)
_GROUPED_ALLREDUCE = Form(Collective.ALLREDUCE, grouped=True)
_GROUPED_ALLREDUCE_IN_PLACE = Form(Collective.ALLREDUCE, in_place=True, grouped=True)
_GROUPED_ALLREDUCE_ASYNC = Form(Collective.ALLREDUCE, grouped=True, blocking=False)
_GROUPED_ALLREDUCE_ASYNC_IN_PLACE = Form(
    Collective.ALLREDUCE, in_place=True, grouped=True, blocking=False
)
_ALLGATHER = Form(Collective.ALLGATHER)
_ALLGATHER_ASYNC = Form(Collective.ALLGATHER, blocking=False)
_GROUPED_ALLGATHER = Form(Collective.ALLGATHER, grouped=True)
_GROUPED_ALLGATHER_ASYNC = Form(Collective.ALLGATHER, grouped=True, blocking=False)
_BROADCAST = Form(Collective.BROADCAST)
_BROADCAST_IN_PLACE = Form(Collective.BROADCAST, in_place=True)
_BROADCAST_ASYNC = Form(Collective.BROADCAST, blocking=False)
_BROADCAST_ASYNC_IN_PLACE = Form(Collective.BROADCAST, in_place=True, blocking=False)
_GROUPED_BROADCAST = Form(Collective.BROADCAST, grouped=True)
_GROUPED_BROADCAST_IN_PLACE = Form(Collective.BROADCAST, in_place=True, grouped=True)
_GROUPED_BROADCAST_ASYNC = Form(Collective.BROADCAST, grouped=True, blocking=False)
_GROUPED_BROADCAST_ASYNC_IN_PLACE = Form(
    Collective.BROADCAST, in_place=True, grouped=True, blocking=False
)
_ALLTOALL = Form(Collective.ALLTOALL)
_ALLTOALL_ASYNC = Form(Collective.ALLTOALL, blocking=False)
_GROUPED_ALLTOALL = Form(Collective.ALLTOALL, grouped=True)
_GROUPED_ALLTOALL_ASYNC = Form(Collective.ALLTOALL, grouped=True, blocking=False)
_REDUCESCATTER = Form(Collective.REDUCESCATTER)
_REDUCESCATTER_ASYNC = Form(Collective.REDUCESCATTER, blocking=False)
_GROUPED_REDUCESCATTER = Form(Collective.REDUCESCATTER, grouped=True)
_GROUPED_REDUCESCATTER_ASYNC = Form(Collective.REDUCESCATTER, grouped=True, blocking=False)
_BARRIER = Form(Collective.BARRIER)
_BARRIER_ASYNC = Form(Collective.BARRIER, blocking=False)
_JOIN = Form(Collective.JOIN)
_JOIN_ASYNC = Form(Collective.JOIN, blocking=False)

#: What a front end whose calls return before they have run must wait for, before this rank joins.
before_join: list[Callable[[], None]] = []


def allreduce(
    tensor: ArrayLike,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Array:
    """Returns postscale_factor * op(prescale_factor * tensor) over the ranks.

    The default op is Average. Every rank gets the same bits.
    """
    if average is not None or op is None:
        op = resolve_op(average, op)
    return call(
        process_set.group,
        _ALLREDUCE,
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
        out=out,
    )


def allreduce_(
    tensor: Array,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    compression: type[Compressor] = Compression.none,
) -> Array:
    """`allreduce`, in place."""
    if average is not None or op is None:
        op = resolve_op(average, op)
    return call(
        process_set.group,
        _ALLREDUCE_IN_PLACE,
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
    )


def allreduce_async(
    tensor: ArrayLike,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    compression: type[Compressor] = Compression.none,
) -> Handle:
    """Starts `allreduce`."""
    if average is not None or op is None:
        op = resolve_op(average, op)
    return call(
        process_set.group,
        _ALLREDUCE_ASYNC,
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
    )


def allreduce_async_(
    tensor: Array,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    compression: type[Compressor] = Compression.none,
) -> Handle:
    """Starts `allreduce`, in place."""
    if average is not None or op is None:
        op = resolve_op(average, op)
    return call(
        process_set.group,
        _ALLREDUCE_ASYNC_IN_PLACE,
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
    )


def grouped_allreduce(
    tensors: Sequence[ArrayLike],
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """`allreduce` of a list."""
    if average is not None or op is None:
        op = resolve_op(average, op)
    return call(
        process_set.group,
        _GROUPED_ALLREDUCE,
        tensors,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
    )


def grouped_allreduce_(
    tensors: Sequence[Array],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    compression: type[Compressor] = Compression.none,
) -> list[Array]:
    """`allreduce` of a list, in place."""
    if average is not None or op is None:
        op = resolve_op(average, op)
    return call(
        process_set.group,
        _GROUPED_ALLREDUCE_IN_PLACE,
        tensors,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
    )


def grouped_allreduce_async(
    tensors: Sequence[ArrayLike],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    compression: type[Compressor] = Compression.none,
) -> Handle:
    """Starts `allreduce` of a list."""
    if average is not None or op is None:
        op = resolve_op(average, op)
    return call(
        process_set.group,
        _GROUPED_ALLREDUCE_ASYNC,
        tensors,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
    )


def grouped_allreduce_async_(
    tensors: Sequence[Array],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    compression: type[Compressor] = Compression.none,
) -> Handle:
    """Starts `allreduce` of a list, in place."""
    if average is not None or op is None:
        op = resolve_op(average, op)
    return call(
        process_set.group,
        _GROUPED_ALLREDUCE_ASYNC_IN_PLACE,
        tensors,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
    )


def allgather(
    tensor: ArrayLike,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Array:
    """Concatenates the ranks' arrays on axis 0, whose length may differ between them."""
    return call(process_set.group, _ALLGATHER, tensor, name, out=out)


def allgather_async(
    tensor: ArrayLike, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `allgather`."""
    return call(process_set.group, _ALLGATHER_ASYNC, tensor, name)


def grouped_allgather(
    tensors: Sequence[ArrayLike],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """`allgather` of a list."""
    return call(process_set.group, _GROUPED_ALLGATHER, tensors, name)


def grouped_allgather_async(
    tensors: Sequence[ArrayLike],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `allgather` of a list."""
    return call(process_set.group, _GROUPED_ALLGATHER_ASYNC, tensors, name)


def broadcast(
    tensor: ArrayLike,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Array:
    """Returns the root's array. `root_rank` is a rank of the job, also within a process set."""
    return call(process_set.group, _BROADCAST, tensor, name, root=root_rank, out=out)


def broadcast_(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Array:
    """`broadcast`, in place."""
    return call(process_set.group, _BROADCAST_IN_PLACE, tensor, name, root=root_rank)


def broadcast_async(
    tensor: ArrayLike,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast`."""
    return call(process_set.group, _BROADCAST_ASYNC, tensor, name, root=root_rank)


def broadcast_async_(
    tensor: Array,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast`, in place."""
    return call(process_set.group, _BROADCAST_ASYNC_IN_PLACE, tensor, name, root=root_rank)


def grouped_broadcast(
    tensors: Sequence[ArrayLike],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """`broadcast` of a list."""
    return call(process_set.group, _GROUPED_BROADCAST, tensors, name, root=root_rank)


def grouped_broadcast_(
    tensors: Sequence[Array],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Array]:
    """`broadcast` of a list, in place."""
    return call(process_set.group, _GROUPED_BROADCAST_IN_PLACE, tensors, name, root=root_rank)


def grouped_broadcast_async(
    tensors: Sequence[ArrayLike],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast` of a list."""
    return call(process_set.group, _GROUPED_BROADCAST_ASYNC, tensors, name, root=root_rank)


def grouped_broadcast_async_(
    tensors: Sequence[Array],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast` of a list, in place."""
    return call(process_set.group, _GROUPED_BROADCAST_ASYNC_IN_PLACE, tensors, name, root=root_rank)


def alltoall(
    tensor: ArrayLike,
    splits: Splits | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    out: Array | None = None,
) -> Any:
    """Sends `splits[i]` consecutive rows to member i, and returns those received, by sender.

    Without `splits` the parts are equal. With it, the result is (rows, rows from each member).
    """
    return call(process_set.group, _ALLTOALL, tensor, name, splits=splits, out=out)


def alltoall_async(
    tensor: ArrayLike,
    splits: Splits | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `alltoall`. Its result always includes the received splits."""
    return call(process_set.group, _ALLTOALL_ASYNC, tensor, name, splits=splits)


def grouped_alltoall(
    tensors: Sequence[ArrayLike],
    splits: Sequence[Splits] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """`alltoall` of a list."""
    return call(process_set.group, _GROUPED_ALLTOALL, tensors, name, splits=splits)


def grouped_alltoall_async(
    tensors: Sequence[ArrayLike],
    splits: Sequence[Splits] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `alltoall` of a list. Its result always includes the received splits."""
    return call(process_set.group, _GROUPED_ALLTOALL_ASYNC, tensors, name, splits=splits)


def reducescatter(
    tensor: ArrayLike,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    splits: Splits | None = None,
    out: Array | None = None,
) -> Array:
    """Reduces, and returns this rank's share of the rows.

    Member i gets `splits[i]` rows. By default the shares are as even as possible, and the lower
    ranks get the extra rows.
    """
    return call(
        process_set.group,
        _REDUCESCATTER,
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
        splits=splits,
        out=out,
    )


def reducescatter_async(
    tensor: ArrayLike,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    splits: Splits | None = None,
    compression: type[Compressor] = Compression.none,
) -> Handle:
    """Starts `reducescatter`."""
    return call(
        process_set.group,
        _REDUCESCATTER_ASYNC,
        tensor,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
        splits=splits,
    )


def grouped_reducescatter(
    tensors: Sequence[ArrayLike],
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    splits: Sequence[Splits] | None = None,
) -> list[Array]:
    """`reducescatter` of a list."""
    return call(
        process_set.group,
        _GROUPED_REDUCESCATTER,
        tensors,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
        splits=splits,
    )


def grouped_reducescatter_async(
    tensors: Sequence[ArrayLike],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    splits: Sequence[Splits] | None = None,
    compression: type[Compressor] = Compression.none,
) -> Handle:
    """Starts `reducescatter` of a list."""
    return call(
        process_set.group,
        _GROUPED_REDUCESCATTER_ASYNC,
        tensors,
        name,
        op,
        prescale_factor,
        postscale_factor,
        compression,
        splits=splits,
    )


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until every member has called it."""
    call(process_set.group, _BARRIER)


def barrier_async(process_set: ProcessSet = global_process_set) -> Handle:
    """Starts `barrier`."""
    return call(process_set.group, _BARRIER_ASYNC)


def join(*, process_set: ProcessSet = global_process_set) -> int:
    """Says that this rank has run out of data, and waits until all have.

    Meanwhile it feeds the identity of their op, such as zeros for a sum or an average, into the
    others' allreduces. Returns the rank that joined last.
    """
    for wait in before_join:
        wait()
    return call(process_set.group, _JOIN)


def join_async(*, process_set: ProcessSet = global_process_set) -> Handle:
    """Starts `join`."""
    for wait in before_join:
        wait()
    return call(process_set.group, _JOIN_ASYNC)


def poll(handle: Handle) -> bool:
    """Whether an operation has ended, so that `synchronize` would not block."""
    return handle.done()


def synchronize(handle: Handle) -> Any:
    """Waits for an operation, and returns its result or raises its error."""
    return handle.wait()

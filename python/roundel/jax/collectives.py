"""The collectives on arrays and pytrees. A pytree is one grouped operation.

They run in program order, eagerly or under `jit`, `grad`, `vmap`, `checkpoint` and control flow.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from roundel._core import allreduce_watchers
from roundel.errors import UsageError
from roundel.jax._arguments import Leaves, check_caller, read_reduction, read_root
from roundel.jax._eager import declining, exchange_rows
from roundel.jax._operation import Operation
from roundel.jax._ordering import is_staging, synchronize
from roundel.options import Average, Compression, Compressor, Sum, resolve_op
from roundel.process_sets import ProcessSet, global_process_set

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "reducescatter",
    "synchronize",
]


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns postscale_factor * op(prescale_factor * tensor) over the ranks; by default Average.

    The gradient is the same allreduce.
    """
    if allreduce_watchers.watchers:
        allreduce_watchers.tell(jax.tree.leaves(tensor))
    with declining("allreduce", name, process_set) as label:
        check_caller(name, process_set)
        how = read_reduction(
            resolve_op(average, op), prescale_factor, postscale_factor, compression
        )
        # The gradient of an integer holds no values, and stays as it is.
        leaves = Leaves(jax.tree.map(lambda x: None if _is_float0(x) else x, tensor), how["op"])
    reduced = leaves.through(Operation("allreduce", label, process_set, **how))
    return jax.tree.map(lambda old, new: old if _is_float0(old) else new, tensor, reduced)


def _is_float0(leaf: Any) -> bool:
    return bool(getattr(leaf, "dtype", None) == jax.dtypes.float0)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's value. `root_rank` is a rank of the job, also within a process set.

    The gradient is the ranks' average on the root, and zero elsewhere.
    """
    with declining("broadcast", name, process_set) as label:
        check_caller(name, process_set)
        root = read_root(root_rank, process_set)
        leaves = Leaves(tensor)
    return leaves.through(Operation("broadcast", label, process_set, root=root))


def allgather(
    tensor: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    sizes: Any = None,
) -> Any:
    """Concatenates the ranks' arrays on axis 0, whose length may differ between them.

    Compiled code needs the lengths in advance: they are equal there, unless `sizes` lists them.
    The gradient is this rank's rows of the ranks' average.
    """
    with declining("allgather", name, process_set) as label:
        check_caller(name, process_set)
        members = len(process_set.ranks)
        leaves = Leaves(tensor)
        rows = leaves.rows()
        received = tuple((each,) * members for each in rows)
        if sizes is not None:
            received = leaves.read_rows("sizes", sizes, members)
    if sizes is None and not is_staging():
        received = exchange_rows("allgather", label, process_set, tuple((each,) for each in rows))
    return leaves.through(Operation("allgather", label, process_set, received=received))


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    received_splits: Any = None,
) -> Any:
    """Sends `splits[i]` consecutive rows to member i, and returns those received, by sender.

    Without `splits` the parts are equal. With it, the result is (rows, rows from each member), and
    compiled code must be given the latter in advance, as `received_splits`. The gradient sends the
    rows back.
    """
    with declining("alltoall", name, process_set) as label:
        check_caller(name, process_set)
        members = len(process_set.ranks)
        leaves = Leaves(tensor)
        rows = leaves.rows()
        if splits is None:
            sent = tuple((each // members,) * members for each in rows)
        else:
            sent = leaves.read_rows("splits", splits, members)
        for index, total in enumerate(map(sum, sent)):
            if total == rows[index]:
                continue
            what = f"the {rows[index]} rows of {leaves.describe(index)}"
            if splits is None:
                raise UsageError(f"{what} do not divide among {members} ranks; pass splits")
            if total > rows[index]:
                raise UsageError(f"the splits {list(sent[index])} add up to more than {what}")
            leaves.arrays[index] = leaves.arrays[index][:total]
        received = sent
        if received_splits is not None:
            received = leaves.read_rows("received_splits", received_splits, members)
        elif splits is not None and is_staging():
            raise UsageError("a compiled alltoall with splits needs received_splits for its shape")
    if received_splits is None and not is_staging():
        received = exchange_rows("alltoall", label, process_set, sent)
    result = leaves.through(
        Operation("alltoall", label, process_set, splits=sent, received=received)
    )
    if splits is None:
        return result
    one_list = np.ndim(splits) == 1 and len(set(received)) == 1
    return result, np.array(received[0] if one_list else received, np.int32)


def reducescatter(
    tensor: Any,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    splits: Any = None,
) -> Any:
    """Reduces, and returns this rank's share of the rows.

    Member i gets `splits[i]` rows. By default the shares are as even as possible, and the lower
    ranks get the extra rows. The gradient is an allgather, times both factors, and for Sum times
    the number of ranks.
    """
    with declining("reducescatter", name, process_set) as label:
        check_caller(name, process_set)
        members = len(process_set.ranks)
        how = read_reduction(op, prescale_factor, postscale_factor, compression)
        leaves = Leaves(tensor, op)
        rows = leaves.rows()
        shares = tuple(tuple(len(range(m, each, members)) for m in range(members)) for each in rows)
        if splits is not None:
            shares = leaves.read_rows("splits", splits, members)
        for index, share in enumerate(shares):
            if sum(share) != rows[index]:
                raise UsageError(
                    f"the splits {list(share)} do not add up to "
                    f"the {rows[index]} rows of {leaves.describe(index)}"
                )
    scale = how["prescale"] * how["postscale"] * (members if op == Sum else 1)
    return leaves.through(
        Operation("reducescatter", label, process_set, splits=shares, gradient_scale=scale, **how)
    )


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until every member has called it."""
    with declining("barrier", None, process_set) as label:
        check_caller(None, process_set)
    Leaves(()).through(Operation("barrier", label, process_set))


def grouped_allreduce(tensors: Iterable[Any], *args: Any, **kwargs: Any) -> list[Any]:
    """`allreduce` of a list."""
    return list(allreduce(list(tensors), *args, **kwargs))


def grouped_allgather(tensors: Iterable[Any], *args: Any, **kwargs: Any) -> list[Any]:
    """`allgather` of a list."""
    return list(allgather(list(tensors), *args, **kwargs))


def grouped_reducescatter(tensors: Iterable[Any], *args: Any, **kwargs: Any) -> list[Any]:
    """`reducescatter` of a list."""
    return list(reducescatter(list(tensors), *args, **kwargs))

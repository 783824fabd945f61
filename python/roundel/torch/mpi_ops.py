"""The collectives on PyTorch tensors, under the module name that Horovod gives them.

    grouped_<name>   takes a list, and is one operation over all of it;
    <name>_async     returns a handle for `synchronize`, which raises if the tensors were changed;
    <name>_          overwrites its input, and returns it.

Only the blocking forms that do not overwrite their input are differentiable. Operations of one kind
pair up across ranks by `name`, and those without one in the order of the calls.
"""

# What `call` returns depends on its form, which the annotations here spell out.
# mypy: disable-error-code="no-any-return"

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from roundel._core import allreduce_watchers, collectives
from roundel._core.collectives import barrier
from roundel._native import Collective, Group, call
from roundel.basics import *  # noqa: F403 (Horovod has these names here too.)
from roundel.errors import CollectiveError, UsageError
from roundel.options import Average, Sum, resolve_op
from roundel.process_sets import ProcessSet, global_process_set
from roundel.torch import differentiable, forms, handover
from roundel.torch.compression import UNCOMPRESSED, NoneCompressor, reduce_compressed, wire_of
from roundel.torch.differentiable import Reduction
from roundel.torch.handles import poll, register, synchronize
from roundel.torch.missed_steps import catch_up
from roundel.torch.reducer import reducers_in
from roundel.torch.sparse import start_sparse_allreduce
from roundel.torch.uncompiled import uncompiled
from roundel.torch.voting import settle_buckets

__all__ = [
    "HorovodInternalError",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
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
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]

HorovodInternalError = CollectiveError


class _RefusedError(UsageError, CollectiveError):
    """A fault of one rank's call that Horovod reports as a failed collective."""


def _named(kind: str, name: str | None) -> str | None:
    return None if name is None else f"{kind}.{name}"


def _reduce(
    collective: Callable[[Sequence[Tensor], Group, Reduction, str | None], list[Tensor]],
    tensors: Sequence[Tensor],
    group: Group,
    name: str | None,
    compression: Any,
    reduction: Reduction,
) -> list[Tensor]:
    wire = wire_of(compression)
    if wire is not None:
        return collective(tensors, group, reduction._replace(wire=wire), name)
    return reduce_compressed(
        tensors, compression, lambda compressed: collective(compressed, group, reduction, name)
    )


@contextmanager
def _refusing_scalars(tensors: Sequence[Tensor]) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if isinstance(tensors, list | tuple) and any(
            isinstance(tensor, Tensor) and tensor.dim() == 0 for tensor in tensors
        ):
            raise _RefusedError(*error.args) from None
        raise


def _scattering(op: int, name: str | None, group: Group) -> str | None:
    """The name of a reducescatter, once its op has been checked."""
    name = _named("reducescatter", name)
    if op not in (Average, Sum):
        fault = f"the op of a reducescatter must be Average or Sum, not {op!r}"
        group.decline(Collective.REDUCESCATTER, name or "", fault)
        raise _RefusedError(fault)
    return name


def _listed(splits: Tensor | Sequence[int] | None) -> object:
    return splits.tolist() if isinstance(splits, Tensor) else splits


@uncompiled
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns postscale_factor * op(prescale_factor * tensor) over the ranks.

    The default op is Average. Every rank gets the same bits.
    """
    if allreduce_watchers.watchers:
        allreduce_watchers.tell([tensor])
    reduction = Reduction(resolve_op(average, op), prescale_factor, postscale_factor)
    name = _named("allreduce", name)
    return _reduce(
        differentiable.allreduce, [tensor], process_set.group, name, compression, reduction
    )[0]


# The call whose latency matters most spares itself `uncompiled`: it has nothing to compile.
def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`allreduce`, in place."""
    if allreduce_watchers.watchers:
        allreduce_watchers.tell([tensor])
    return call(
        process_set.group,
        forms.ALLREDUCE_IN_PLACE,
        tensor,
        _named("allreduce", name),
        resolve_op(average, op),
        prescale_factor,
        postscale_factor,
        UNCOMPRESSED,
    )


@uncompiled
def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce`."""
    if allreduce_watchers.watchers:
        allreduce_watchers.tell([tensor])
    reduction = resolve_op(average, op), prescale_factor, postscale_factor, UNCOMPRESSED
    name = _named("allreduce", name)
    return register(
        call(process_set.group, forms.ALLREDUCE_ASYNC, tensor, name, *reduction), [tensor]
    )


@uncompiled
def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce`, in place."""
    if allreduce_watchers.watchers:
        allreduce_watchers.tell([tensor])
    reduction = resolve_op(average, op), prescale_factor, postscale_factor, UNCOMPRESSED
    name = _named("allreduce", name)
    return register(
        call(process_set.group, forms.ALLREDUCE_ASYNC_IN_PLACE, tensor, name, *reduction), [tensor]
    )


@uncompiled
def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of a list."""
    if allreduce_watchers.watchers:
        allreduce_watchers.tell(tensors)
    reduction = Reduction(resolve_op(average, op), prescale_factor, postscale_factor)
    name = _named("allreduce", name)
    return _reduce(
        differentiable.allreduce, tensors, process_set.group, name, compression, reduction
    )


@uncompiled
def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    """`allreduce` of a list, in place."""
    if allreduce_watchers.watchers:
        allreduce_watchers.tell(tensors)
    reduction = resolve_op(average, op), prescale_factor, postscale_factor, UNCOMPRESSED
    name = _named("allreduce", name)
    return tuple(
        call(process_set.group, forms.GROUPED_ALLREDUCE_IN_PLACE, tensors, name, *reduction)
    )


@uncompiled
def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce` of a list."""
    if allreduce_watchers.watchers:
        allreduce_watchers.tell(tensors)
    reduction = resolve_op(average, op), prescale_factor, postscale_factor, UNCOMPRESSED
    name = _named("allreduce", name)
    return register(
        call(process_set.group, forms.GROUPED_ALLREDUCE_ASYNC, tensors, name, *reduction), tensors
    )


@uncompiled
def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce` of a list, in place."""
    if allreduce_watchers.watchers:
        allreduce_watchers.tell(tensors)
    reduction = resolve_op(average, op), prescale_factor, postscale_factor, UNCOMPRESSED
    name = _named("allreduce", name)
    return register(
        call(process_set.group, forms.GROUPED_ALLREDUCE_ASYNC_IN_PLACE, tensors, name, *reduction),
        tensors,
    )


@uncompiled
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Returns a function that waits for an uncoalesced tensor with every rank's entries."""
    wait = start_sparse_allreduce([tensor], process_set.group, op, _named("sparse_allreduce", name))
    return uncompiled(lambda: wait()[0])


@uncompiled
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors on axis 0, whose length may differ between them."""
    return grouped_allgather([tensor], name, process_set)[0]


@uncompiled
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `allgather`."""
    name = _named("allgather", name)
    with _refusing_scalars([tensor]):
        return register(call(process_set.group, forms.ALLGATHER_ASYNC, tensor, name), [tensor])


@uncompiled
def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of a list."""
    name = _named("allgather", name)
    with _refusing_scalars(tensors):
        return tuple(differentiable.allgather(tensors, process_set.group, name))


@uncompiled
def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `allgather` of a list."""
    name = _named("allgather", name)
    with _refusing_scalars(tensors):
        return register(
            call(process_set.group, forms.GROUPED_ALLGATHER_ASYNC, tensors, name), tensors
        )


@uncompiled
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the root's tensor. `root_rank` is a rank of the job, also within a process set."""
    return differentiable.broadcast(tensor, process_set.group, root_rank, _named("broadcast", name))


@uncompiled
def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast`, in place."""
    name = _named("broadcast", name)
    return call(process_set.group, forms.BROADCAST_IN_PLACE, tensor, name, root=root_rank)


@uncompiled
def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast`."""
    name = _named("broadcast", name)
    return register(
        call(process_set.group, forms.BROADCAST_ASYNC, tensor, name, root=root_rank), [tensor]
    )


@uncompiled
def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast`, in place."""
    name = _named("broadcast", name)
    return register(
        call(process_set.group, forms.BROADCAST_ASYNC_IN_PLACE, tensor, name, root=root_rank),
        [tensor],
    )


@uncompiled
def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[i]` consecutive rows to member i, and returns those received, by sender.

    Without `splits` the parts are equal. With it, the result is (rows, rows from each member).
    """
    name = _named("alltoall", name)
    output, received = differentiable.alltoall(tensor, process_set.group, _listed(splits), name)
    return output if splits is None else (output, received)


@uncompiled
def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `alltoall`. Its result always includes the received splits."""
    name = _named("alltoall", name)
    return register(
        call(process_set.group, forms.ALLTOALL_ASYNC, tensor, name, splits=_listed(splits)),
        [tensor],
    )


@uncompiled
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces, and returns this rank's share of the rows. The lower ranks get the extra ones."""
    return grouped_reducescatter(
        [tensor], name, compression, op, process_set, prescale_factor, postscale_factor
    )[0]


@uncompiled
def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts `reducescatter`."""
    group = process_set.group
    name = _scattering(op, name, group)
    reduction = Reduction(op, prescale_factor, postscale_factor)
    return register(call(group, forms.REDUCESCATTER_ASYNC, tensor, name, *reduction), [tensor])


@uncompiled
def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of a list."""
    group = process_set.group
    name = _scattering(op, name, group)
    reduction = Reduction(op, prescale_factor, postscale_factor)
    return _reduce(differentiable.reducescatter, tensors, group, name, compression, reduction)


@uncompiled
def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts `reducescatter` of a list."""
    group = process_set.group
    name = _scattering(op, name, group)
    reduction = Reduction(op, prescale_factor, postscale_factor)
    return register(
        call(group, forms.GROUPED_REDUCESCATTER_ASYNC, tensors, name, *reduction), tensors
    )


@uncompiled
def join(device: int = -1, *, process_set: ProcessSet = global_process_set) -> int:
    """Says that this rank has run out of data, and waits until all have.

    Meanwhile it stands in for the others' allreduces, with zeros, or for Min, Max and Product with
    what changes nothing. It does so from the GPU that it has used with them before, so `device`
    makes no difference. Then all take the parameters and the state of their distributed optimizers
    from the rank that joined last, which it returns.
    """
    settle_buckets(process_set)
    end_offer = handover.offer([*reducers_in(process_set)], process_set)
    last_joined = collectives.join(process_set=process_set)
    end_offer()
    handover.return_shards(process_set, last_joined)
    catch_up(process_set, last_joined)
    return last_joined

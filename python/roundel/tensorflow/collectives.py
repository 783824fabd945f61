"""Collectives on TensorFlow tensors, for eager mode and graphs. See docs/tensorflow.md."""

import contextlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel._core import allreduce_watchers
from roundel.basics import Average, ProcessSet, Sum, global_process_set, size
from roundel.options import resolve_op
from roundel.sharded_tables import refuse_to_broadcast_shards
from roundel.tensorflow import _derivatives  # noqa: F401 (registers the gradients)
from roundel.tensorflow._backward_order import in_order
from roundel.tensorflow._compiled import is_compiling, refusal
from roundel.tensorflow._missed_steps import catch_up_after
from roundel.tensorflow._ops import Address, for_whole_models, issue, no_autograph, size_op
from roundel.tensorflow.compression import Compression, wire_format


def _on(device: str) -> Any:
    return tf.device(device) if device else contextlib.nullcontext()


def _issue_group(
    collective: str, address: Address, tensors: Iterable[Any], **attrs: Any
) -> list[tf.Tensor]:
    inputs = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if not inputs:
        return []
    return list(in_order(lambda ordered: issue(collective, address, ordered, **attrs), inputs))


def reduce_dense(
    collective: str, address: Address, tensors: Iterable[Any], compression: Any, **attrs: Any
) -> list[tf.Tensor]:
    size()  # Before init this raises a ValueError, as Horovod's reductions do.
    wire = wire_format(compression)
    if wire is not None:
        return _issue_group(collective, address, tensors, compression=wire, **attrs)
    packed = [compression.compress(tf.convert_to_tensor(tensor)) for tensor in tensors]
    payloads = [payload for payload, _ in packed]
    reduced = _issue_group(collective, address, payloads, compression=0, **attrs)
    return [compression.decompress(x, ctx) for x, (_, ctx) in zip(reduced, packed, strict=True)]


def _allreduce_slices(
    address: Address, slices: list[tf.IndexedSlices], op: int
) -> list[tf.IndexedSlices]:
    parts = [part for each in slices for part in (each.values, each.indices)]
    gathered = _issue_group("allgather", address, parts, skip_joined=True)
    results = []
    for each, values, indices in zip(slices, gathered[::2], gathered[1::2], strict=True):
        if op == Average:
            values = values / tf.cast(size_op(address.process_set), values.dtype)
        results.append(tf.IndexedSlices(values, indices, each.dense_shape))
    return results


@no_autograph
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Returns `postscale_factor * op(prescale_factor * tensor)` over the ranks; op is Average
    by default. `tf.IndexedSlices` stay sparse: the result lists the rows of every rank."""
    return grouped_allreduce(
        [tensor],
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        op=resolve_op(average, op),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
        ignore_name_scope=ignore_name_scope,
        name=name,
    )[0]


@no_autograph
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of several tensors, dense or sparse and of any types, as one operation."""
    tensors = list(tensors)
    if allreduce_watchers.watchers:
        allreduce_watchers.tell(tensors)
    return allreduce_at(
        Address.of(process_set, name, ignore_name_scope),
        tensors,
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        op=resolve_op(average, op),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
    )


def allreduce_at(
    address: Address,
    tensors: list[Any],
    *,
    device_dense: str,
    device_sparse: str,
    compression: Any,
    op: int,
    prescale_factor: float,
    postscale_factor: float,
) -> list[Any]:
    dense = [tensor for tensor in tensors if not isinstance(tensor, tf.IndexedSlices)]
    sparse = [tensor for tensor in tensors if isinstance(tensor, tf.IndexedSlices)]
    if sparse and (op not in (Average, Sum) or prescale_factor != 1 or postscale_factor != 1):
        raise NotImplementedError(
            "allreduce of tf.IndexedSlices takes only Sum or Average, and no scale factors; "
            "make them dense with tf.convert_to_tensor, or with sparse_as_dense=True"
        )
    attrs = {"reduce_op": op, "prescale": prescale_factor, "postscale": postscale_factor}
    with _on(device_dense):
        reduced = reduce_dense("allreduce", address, dense, compression, **attrs)
    if not sparse:
        return reduced
    with _on(device_sparse):
        gathered = _allreduce_slices(address.part("sparse"), sparse, op)
    results = {False: iter(reduced), True: iter(gathered)}
    return [next(results[isinstance(tensor, tf.IndexedSlices)]) for tensor in tensors]


@no_autograph
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Concatenates the ranks' tensors on axis 0, whose length may differ between them."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@no_autograph
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """`allgather` of several tensors as one operation."""
    address = Address.of(process_set, name, ignore_name_scope)
    return _issue_group("allgather", address, tensors, skip_joined=False)


@no_autograph
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Returns the tensor of `root_rank`, which is numbered within the whole job."""
    address = Address.of(process_set, name, ignore_name_scope)
    return _issue_group("broadcast", address, [tensor], root_rank=root_rank)[0]


@no_autograph
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Overwrites variables with those of `root_rank`, as one operation, and returns the values."""
    variables = list(variables)
    refuse_to_broadcast_shards(variables)
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise ValueError(f"only variables can be overwritten, not a {type(variable).__name__}")
    address = Address.of(process_set, name)
    with for_whole_models():
        values = _issue_group("broadcast", address, variables, root_rank=root_rank)
    assigned = [variable.assign(value) for variable, value in zip(variables, values, strict=True)]
    if tf.executing_eagerly():
        return values
    with tf.control_dependencies([each for each in assigned if each is not None]):
        return [tf.identity(value) for value in values]


@no_autograph
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[i]` consecutive rows to member i, and returns the rows received with their
    counts by sender. Without `splits` the parts are equal, and only the rows are returned."""
    address = Address.of(process_set, name, ignore_name_scope)
    if is_compiling():
        if splits is not None:
            raise refusal("alltoall with splits", "the shape of its result depends on the peers")
        return _issue_group("alltoall", address, [tensor])[0]
    counts = tf.convert_to_tensor([] if splits is None else splits, dtype_hint=tf.int32)
    if counts.dtype == tf.int64:
        counts = tf.saturate_cast(counts, tf.int32)
    output, received_splits = in_order(
        lambda ordered: issue("alltoall", address, ordered[0], counts),
        [tf.convert_to_tensor(tensor)],
    )
    return output if splits is None else (output, received_splits)


@no_autograph
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Reduces by Sum or Average, and returns this rank's share of the rows. Where they do not
    divide evenly, the lower ranks get one more."""
    address = Address.of(process_set, name, ignore_name_scope)
    attrs = {"reduce_op": op, "prescale": prescale_factor, "postscale": postscale_factor}
    with _on(device_dense):
        return reduce_dense("reducescatter", address, [tensor], compression, **attrs)[0]


@no_autograph
def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """`reducescatter` of several tensors as one operation."""
    attrs = {"reduce_op": op, "prescale": prescale_factor, "postscale": postscale_factor}
    with _on(device_dense):
        return reduce_dense("reducescatter", Address.of(process_set), tensors, compression, **attrs)


@no_autograph
def join(*, process_set: ProcessSet = global_process_set) -> tf.Tensor:
    """Says that this rank has run out of work. Until all have joined, it feeds the identity of
    their op into the others' allreduces. Returns the rank that joined last."""
    if is_compiling():
        raise refusal("join", "it has no custom call")
    address = Address.of(process_set)
    return catch_up_after(lambda: issue("join", address), process_set)

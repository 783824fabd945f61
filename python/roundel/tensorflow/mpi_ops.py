"""The names that Horovod programs import from `horovod.tensorflow.mpi_ops`."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel import basics
from roundel.basics import *  # noqa: F403
from roundel.basics import ProcessSet, Sum, global_process_set
from roundel.options import resolve_op
from roundel.tensorflow._ops import (
    Address,
    local_rank_op,
    local_size_op,
    no_autograph,
    process_set_included_op,
    rank_op,
    size_op,
)
from roundel.tensorflow.collectives import (
    allgather,
    alltoall,
    broadcast,
    broadcast_,
    grouped_allgather,
    grouped_allreduce,
    join,
    reduce_dense,
)
from roundel.tensorflow.compression import Compression  # type: ignore[assignment]

__all__ = [
    "allgather",
    "alltoall",
    "broadcast",
    "broadcast_",
    "check_num_rank_power_of_2",
    "grouped_allgather",
    "handle_average_backwards_compatibility",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "size_op",
]
__all__ += basics.__all__


def check_num_rank_power_of_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank.bit_count() == 1


def handle_average_backwards_compatibility(op: int | None, average: bool | None) -> int:
    """The reduction that a call with these two arguments asks for."""
    return resolve_op(average, op)


# Horovod's plain forms of the reductions. They sum by default, and order their arguments otherwise.


@no_autograph
def _grouped_allreduce(
    tensors: Iterable[Any],
    name: str | None = None,
    op: int = Sum,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    return grouped_allreduce(
        map(tf.convert_to_tensor, tensors),
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
        ignore_name_scope=ignore_name_scope,
        name=name,
    )


@no_autograph
def _allreduce(tensor: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
    return _grouped_allreduce([tensor], *args, **kwargs)[0]


@no_autograph
def _grouped_reducescatter(
    tensors: Iterable[Any],
    name: str | None = None,
    op: int = Sum,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    address = Address.of(process_set, name, ignore_name_scope)
    attrs = {"reduce_op": op, "prescale": prescale_factor, "postscale": postscale_factor}
    return reduce_dense("reducescatter", address, tensors, Compression.none, **attrs)


@no_autograph
def _reducescatter(tensor: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
    return _grouped_reducescatter([tensor], *args, **kwargs)[0]

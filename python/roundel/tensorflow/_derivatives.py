"""Registers the gradients of the collectives, as Horovod defines them.

They take each rank's loss to be one term of a mean over the ranks.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from roundel.basics import Average, Sum
from roundel.tensorflow._compiled import gradient_like
from roundel.tensorflow._ops import Address, issue, member_op, rank_op, size_op

_Tensors = list[tf.Tensor]
#: Takes the op, an address for its own use, and the floating inputs with their outputs' gradients.
_Rule = Callable[[tf.Operation, Address, _Tensors, _Tensors], _Tensors]


def _average(address: Address, tensors: _Tensors) -> _Tensors:
    attrs = {"reduce_op": Average, "prescale": 1.0, "postscale": 1.0, "compression": 0}
    return list(issue("allreduce", address, tensors, **attrs))


def _allreduce(op: tf.Operation, address: Address, _: _Tensors, grads: _Tensors) -> _Tensors:
    attrs = {key: op.get_attr(key) for key in ("reduce_op", "prescale", "postscale", "compression")}
    return list(issue("allreduce", address, grads, **attrs))


def _allgather(_: tf.Operation, address: Address, inputs: _Tensors, grads: _Tensors) -> _Tensors:
    own_rows = tf.stack([tf.shape(tensor, tf.int64)[0] for tensor in inputs])
    (rows,) = issue("allgather", address.part("rows"), [own_rows[None]], skip_joined=False)
    member = member_op(address.process_set)
    starts = tf.reduce_sum(rows[:member], axis=0)
    ends = starts + own_rows
    return [grad[starts[i] : ends[i]] for i, grad in enumerate(_average(address, grads))]


def _broadcast(op: tf.Operation, address: Address, _: _Tensors, grads: _Tensors) -> _Tensors:
    is_root = tf.equal(rank_op(), op.get_attr("root_rank"))
    return [tf.where(is_root, grad, tf.zeros((), grad.dtype)) for grad in _average(address, grads)]


def _alltoall(op: tf.Operation, address: Address, inputs: _Tensors, grads: _Tensors) -> _Tensors:
    returned, _ = issue("alltoall", address, grads[0], op.outputs[1])
    unsent_rows = inputs[0][tf.shape(returned)[0] :]
    return [tf.concat([returned, tf.zeros_like(unsent_rows)], axis=0)]


def _reducescatter(op: tf.Operation, address: Address, _: _Tensors, grads: _Tensors) -> _Tensors:
    factor = tf.constant(op.get_attr("prescale") * op.get_attr("postscale"), tf.float64)
    if op.get_attr("reduce_op") == Sum:
        factor *= tf.cast(size_op(address.process_set), tf.float64)
    scaled = [grad * tf.cast(factor, grad.dtype) for grad in grads]
    return list(issue("allgather", address, scaled, skip_joined=False))


def _register(op_type: str, rule: _Rule) -> None:
    def gradient(op: tf.Operation, *grads: Any) -> list[tf.Tensor | None]:
        results: list[tf.Tensor | None] = [None] * len(op.inputs)
        floating = [i for i in range(len(grads)) if op.inputs[i].dtype.is_floating]
        if floating:
            inputs = [op.inputs[i] for i in floating]
            dense = [gradient_like(op.outputs[i], grads[i]) for i in floating]
            address = Address.of_op(op).part("gradient")
            for i, result in zip(floating, rule(op, address, inputs, dense), strict=True):
                results[i] = result
        return results

    for suffix in "", "Blocking", "OnGpu", "OnGpuBlocking":
        tf.RegisterGradient(op_type + suffix)(gradient)


_register("RoundelAllreduce", _allreduce)
_register("RoundelAllgather", _allgather)
_register("RoundelBroadcast", _broadcast)
_register("RoundelAlltoall", _alltoall)
_register("RoundelReducescatter", _reducescatter)
_register("RoundelBeginAllreduce", _allreduce)
tf.RegisterGradient("RoundelEndAllreduce")(lambda _, *grads: [*grads, None, None])

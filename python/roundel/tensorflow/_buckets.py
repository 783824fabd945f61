"""Sends buckets of gradients while a graph is still computing the others.

An asynchronous op that is ready must still get a thread, and TensorFlow prefers to go on with the
backward pass. So a bucket is two ops. One only hands it to the engine, and the rest of the pass is
made to wait for that one. The other takes the result.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from roundel.tensorflow import _devices, _library, _ops
from roundel.tensorflow._compat import record
from roundel.tensorflow._compiled import is_compiling
from roundel.tensorflow._ops import Address

_Tensors = list[tf.Tensor]


def can_pair_by_name() -> bool:
    return tf.executing_eagerly() or is_compiling() or _ops._graph_keeps_program_order()


def reduce_buckets(
    address: Address,
    buckets: list[_Tensors],
    rest: list[Any],
    reduce: Callable[[Address, list[Any]], list[Any]],
    **attrs: Any,
) -> tuple[list[_Tensors], list[Any]]:
    """Does what `reduce` would do to each bucket and to `rest`. `attrs` are those of its op.

    The reduction of `rest` must fail on all ranks if their buckets differ: no bucket is waited for
    before it has succeeded. Eager and compiled code sends the same operations one by one, so that
    ranks need not run a step in the same way.
    """
    named = {replace(address, name=f"roundel.bucket.{i}"): each for i, each in enumerate(buckets)}
    tensors = [tensor for bucket in buckets for tensor in bucket]
    if tf.executing_eagerly() or is_compiling() or record.should_record_backprop(tensors):
        reduced_rest = reduce(address, rest)
        with tf.control_dependencies(tensors_of(reduced_rest)):
            return [reduce(*pair) for pair in named.items()], reduced_rest

    begin, end = _library.wrappers.roundel_begin_allreduce, _library.wrappers.roundel_end_allreduce
    unfinished = {at: _issue(begin, at, bucket, **attrs) for at, bucket in named.items()}
    begun = [outputs[0].op for outputs in unfinished.values()]
    with tf.control_dependencies(begun):
        reduced_rest = reduce(address, rest)
    with tf.control_dependencies(tensors_of(reduced_rest)):
        ended = [_issue(end, at, outputs, **attrs) for at, outputs in unfinished.items()]
    # On an accelerator, the pass would then wait for each bucket's copy to the host.
    if not _devices.has_accelerator():
        _hold_back_later_ops(begun, tensors_of(rest) + tensors)
    return ended, reduced_rest


def tensors_of(gradients: list[Any]) -> _Tensors:
    return [each.values if isinstance(each, tf.IndexedSlices) else each for each in gradients]


def _issue(half: Callable[..., Any], address: Address, tensors: _Tensors, **attrs: Any) -> _Tensors:
    attrs.update(process_set=address.process_set, pair_by_node=False, advice=address.advice)
    with _devices.at_home():
        key, token = _ops._key(address.name), _ops._ordering_token(address)
        return list(half(tensors, key, token, **attrs))


def _hold_back_later_ops(begun: list[tf.Operation], gradients: _Tensors) -> None:
    """Makes each op that leads to `gradients` wait for the buckets that were full before it.

    A tape makes ops in an order in which they can run, so these edges all point one way.
    """
    graph = begun[0].graph
    operations = graph.get_operations()
    age = {op: index for index, op in enumerate(operations)}

    def full_at(begin: tf.Operation) -> int:
        *tensors, _, token = begin.inputs
        earlier_uses = [op for op in token.consumers() if age[op] < age[begin]]
        needs = [tensor.op for tensor in tensors] + earlier_uses + begin.control_inputs
        return max(age[op] for op in needs)

    gates = {begin: full_at(begin) for begin in begun}
    leading = {each.op for each in gradients if getattr(each, "graph", None) is graph}
    later = operations[min(gates.values()) + 1 :]
    for op in reversed(later):
        if op in leading:
            leading.update(tensor.op for tensor in op.inputs)

    # Only the first ops get an edge, because TensorFlow fuses none that has one.
    waits_for: dict[tf.Operation, set[tf.Operation]] = {}
    for op in later:
        if op in leading and len(op.inputs) > 0:
            waits_for[op] = set().union(*(waits_for.get(tensor.op, ()) for tensor in op.inputs))
            for begin, full in gates.items():
                if full < age[op] and begin not in waits_for[op]:
                    op._add_control_input(begin)
                    waits_for[op].add(begin)

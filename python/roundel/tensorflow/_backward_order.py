"""Makes gradient tapes differentiate collectives in reverse program order.

A tape takes independent branches in an order that depends on the ids of their tensors, which differ
between ranks. Gradients of collectives are collectives, and would meet the wrong counterparts. So
the tape is told that each collective depends on the one before, by an edge that carries nothing.

It cannot see such edges inside a function, conditional or loop that it has recorded as one op. But
only its start is arbitrary: from a single target its order is fixed, and so it is given one.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from roundel.tensorflow._compat import GRAPHS, record

#: For each graph, or thread in eager mode, an output of its latest recorded collective. The tape
#: keeps that alive for as long as it matters.
_latest: weakref.WeakKeyDictionary[Any, weakref.ref[tf.Tensor]] = weakref.WeakKeyDictionary()


def _depending_on(tensor: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
    with record.stop_recording():
        same = tf.identity(tensor)
    record.record_operation("RoundelOrder", [same], [tensor, previous], lambda grad: [grad, None])
    return same


@functools.cache
def _start_tapes_from_one_target() -> None:
    GRAPHS.require()
    differentiate = tf.GradientTape.gradient

    @functools.wraps(differentiate)
    def gradient(
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        targets = tf.nest.flatten(target)
        are_dense = all(isinstance(each, tf.Tensor) and each.dtype.is_floating for each in targets)
        if len(targets) > 1 and are_dense and tape._tape is not None:
            given = tf.nest.flatten(output_gradients) if output_gradients is not None else None
            starts = [
                tf.ones_like(each) if start is None else tf.convert_to_tensor(start)
                for each, start in zip(targets, given or [None] * len(targets), strict=True)
            ]
            target, output_gradients = tf.identity(tf.zeros(())), None
            with tape._ensure_recording():
                record.record_operation("RoundelTargets", [target], targets, lambda _: starts)
        return differentiate(tape, target, sources, output_gradients, *args, **kwargs)

    tf.GradientTape.gradient = tf.autograph.experimental.do_not_convert(gradient)


def in_order(collective: Callable[[list[tf.Tensor]], Any], tensors: list[tf.Tensor]) -> Any:
    """Returns `collective(tensors)`, whose output i belongs to tensor i."""
    if tf.inside_function():
        _start_tapes_from_one_target()
    if not record.could_possibly_record():
        return collective(tensors)
    recorded = [
        index
        for index, tensor in enumerate(tensors)
        if tensor.dtype.is_floating and record.should_record_backprop([tensor])
    ]
    if not recorded:
        return collective(tensors)

    index, tensors = recorded[0], list(tensors)
    eager = tf.executing_eagerly()
    scope = threading.current_thread() if eager else tf.compat.v1.get_default_graph()
    if scope in _latest and (previous := _latest[scope]()) is not None:
        tensors[index] = _depending_on(tensors[index], previous)
    outputs = collective(tensors)
    _latest[scope] = weakref.ref(outputs[index])
    return outputs

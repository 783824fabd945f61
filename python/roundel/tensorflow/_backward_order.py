"""Makes gradient tapes differentiate collectives in reverse program order.

A tape takes independent branches in an order that depends on the ids of their tensors, which differ
between ranks. Gradients of collectives are collectives, and would meet the wrong counterparts. So
the tape is told that each collective depends on the one before, by an edge that carries nothing.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

#: For each graph, or thread in eager mode, an output of its latest recorded collective. The tape
#: keeps that alive for as long as it matters.
_latest: weakref.WeakKeyDictionary[Any, weakref.ref[tf.Tensor]] = weakref.WeakKeyDictionary()


def _depending_on(tensor: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
    with record.stop_recording():
        same = tf.identity(tensor)
    record.record_operation("RoundelOrder", [same], [tensor, previous], lambda grad: [grad, None])
    return same


def in_order(collective: Callable[[list[tf.Tensor]], Any], tensors: list[tf.Tensor]) -> Any:
    """Returns `collective(tensors)`, whose output i belongs to tensor i."""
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

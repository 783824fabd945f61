"""Checks, as they train, that the ranks' variables stay alike.

A graph reads the variables in a conditional, so that a step which reports nothing does not touch
them. A compiled function hands them to a custom call, which costs nothing but their addresses.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel._core.sketches import (
    FLOATS,
    Manifest,
    Variable,
    coefficients_for,
    compare_in_full,
    sketch_on_device,
)
from roundel._native import ReplicaCheck
from roundel.process_sets import ProcessSet
from roundel.tensorflow import _compiled, _devices, _library, _missed_steps, _ops
from roundel.tensorflow._compat import is_resource_variable, record
from roundel.tensorflow._stablehlo import Attribute

_ARRAY_FUNCTIONS = SimpleNamespace(
    reshape=tf.reshape, sum=tf.reduce_sum, sqrt=tf.sqrt, concatenate=tf.concat
)
# The devices that are known to have those kernels. Any other's weights are copied to the host.
_SKETCHING_DEVICES = ("GPU",)
# Up to so many elements, a copy costs no more than the op that avoids it.
_CHEAP_TO_COPY = 1 << 14


class ReplicaWatch:
    """Of the trainable variables among `sources`. Each step may make a new one."""

    def __init__(self, process_set: ProcessSet, sources: Sequence[Any]) -> None:
        self._process_set = process_set
        self._variables: list[tf.Variable] = []
        listed = []
        for source in sources:
            if isinstance(source, tf.Tensor) or not source.trainable:
                continue
            variable = source if isinstance(source, tf.Variable) else source.value
            shape, dtype = variable.shape, variable.dtype.name
            if is_resource_variable(variable) and dtype in FLOATS and shape.is_fully_defined():
                name = getattr(source, "path", None) or source.name.removesuffix(":0")
                self._variables.append(variable)
                listed.append(Variable(dtype, math.prod(shape), name))
        self._manifest = Manifest(listed)

    def count_step(self, passes: int, after: Sequence[tf.Tensor] = ()) -> None:
        """Raises, at the same step on all members, once the variables have drifted.

        A graph does so only `after` these tensors, so that it abandons no collective half-way.
        """
        check = _native.replica_check(self._process_set.group)
        if check is None or not self._variables:
            return
        _missed_steps.remember(self._process_set, self._manifest, self._variables)
        if tf.executing_eagerly():
            if (ticket := check.count_step(self._manifest.model, passes)) is not None:
                self._report_now(check, ticket)
            return
        with record.stop_recording():
            if _compiled.is_compiling():
                self._add_custom_call(passes)
            elif _ops._graph_keeps_program_order():
                self._add_ops(passes, after)

    def compare(self) -> None:
        """For when training is over. It waits for the members."""
        is_possible = self._variables and tf.executing_eagerly()
        compare_in_full(self._process_set, self._report_now if is_possible else lambda *_: None)

    def _report_now(self, check: ReplicaCheck, ticket: int) -> None:
        sketches = self._sketches().numpy().tobytes()
        check.report(self._manifest.model, ticket, self._manifest.text, sketches)

    def _add_ops(self, passes: int, after: Sequence[tf.Tensor]) -> None:
        address = _ops.Address.of(self._process_set)
        token = _ops._ordering_token(address)
        attrs = {"process_set": address.process_set, "model": self._manifest.model}
        with tf.control_dependencies(after), _devices.at_home():
            due, ticket = _library.wrappers.roundel_count_step(token, passes=passes, **attrs)

        def report() -> tf.Tensor:
            sketches = self._sketches()
            with _devices.at_home():
                _library.wrappers.roundel_report_sketches(
                    ticket, sketches, token, manifest=self._manifest.text, **attrs
                )
            return tf.constant(True)

        conditional = tf.cond(due, report, lambda: tf.constant(False)).op.inputs[0].op
        # Lowered, the branch's nodes cost time even when it is not taken. But only then can they
        # be on several devices.
        if not _devices.has_accelerator():
            lowering = tf.compat.v1.AttrValue(b=False)
            conditional._set_attr("_lower_using_switch_merge", lowering)

    def _add_custom_call(self, passes: int) -> None:
        if not _compiled.xla_supported():
            return  # The reduction says why.
        site = _ops._site("allreduce", _ops.Address.of(self._process_set))
        attributes: dict[str, Attribute] = {
            "process_set": site.process_set,
            "model": self._manifest.model,
            "passes": passes,
            "manifest": self._manifest.text,
        }
        _compiled.show("check_replicas", site, list(map(_read, self._variables)), attributes)

    def _sketches(self) -> tf.Tensor:
        parts: list[tf.Tensor] = []
        for variable in self._variables:
            with tf.device(variable.device):
                value = _read_in_place(variable)
                if tf.DeviceSpec.from_string(variable.device).device_type in _SKETCHING_DEVICES:
                    self._sketch_on_device(value, parts)
                    continue
            with _devices.on_host():
                parts.append(_library.wrappers.roundel_sketch(value, block=self._manifest.block))
        with tf.device("CPU:0"):
            return tf.concat(parts, 0)

    def _sketch_on_device(self, value: tf.Tensor, parts: list[tf.Tensor]) -> None:
        block, chunk = self._manifest.block, self._manifest.chunk
        flat = tf.reshape(value, [-1])
        for begin in range(0, flat.shape[0], chunk):
            with tf.control_dependencies(parts[-1:]):  # One chunk's temporaries at a time.
                piece = tf.cast(flat[begin : begin + chunk], tf.float32)
                padded = tf.pad(piece, [[0, -piece.shape[0] % block]])
                coefficients = tf.constant(coefficients_for(block))
                sketches = sketch_on_device(_ARRAY_FUNCTIONS, padded, block, coefficients)
                parts.append(tf.reshape(sketches, [-1]))


def _read(variable: tf.Variable) -> tf.Tensor:
    """In the variable's own type, whatever a mixed-precision layer would cast it to."""
    value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    value.set_shape(variable.shape)
    return value


def _read_in_place(variable: tf.Variable) -> tf.Tensor:
    """Plain reading copies a variable that has had a sparse update."""
    if variable.shape.num_elements() <= _CHEAP_TO_COPY:
        return _read(variable)
    sharing = tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    with tf.control_dependencies([] if sharing is None else [sharing]):
        return _read(variable)

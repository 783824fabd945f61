"""Elastic training for TensorFlow. See docs/elastic.md."""

import gc
import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from roundel.elastic import ObjectState, State, _randomness, run
from roundel.elastic._state import VariablesState
from roundel.errors import UsageError
from roundel.sharded_tables import is_shard

if TYPE_CHECKING:
    from roundel.keras.elastic import TensorFlowKerasState

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


def __getattr__(name: str) -> Any:
    """Keras is imported only for a script that uses it. Its adapter also imports this one."""
    if name == "TensorFlowKerasState":
        return importlib.import_module("roundel.keras.elastic").TensorFlowKerasState
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _read_generator() -> Any:
    return tf.random.get_global_generator().state.numpy() if tf.executing_eagerly() else None


def _write_generator(state: Any) -> None:
    if state is not None and tf.executing_eagerly():
        tf.random.get_global_generator().reset(state)


_randomness.SOURCES["tensorflow"] = _randomness.Source(_read_generator, _write_generator)


def _optimizers_among(variables: list[Any]) -> list[Any]:
    """Keras' optimizers whose count of steps is listed. No variable knows its optimizer."""
    counts = {id(each) for each in variables if "iteration" in getattr(each, "name", "")}
    if not counts:
        return []
    objects = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, objects))
        if any("apply_gradients" in vars(base) for base in kind.__mro__)
    }
    optimizers = (each for each in objects if type(each) in kinds)
    return [each for each in optimizers if not counts.isdisjoint(map(id, vars(each).values()))]


def _variables_of(optimizer: Any) -> list[Any]:
    listed = optimizer.variables
    return list(listed() if callable(listed) else listed)


class TensorFlowState(VariablesState):
    """Variables, and an attribute for each keyword.

    In a TF1 graph the variables are by default the global ones, and `session` the default one.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        self.session = None
        if not tf.compat.v1.executing_eagerly_outside_functions():
            self.session = session or tf.compat.v1.get_default_session()
            if self.session is None:
                raise UsageError("in a TF1 graph, TensorFlowState needs a session")
            variables = tf.compat.v1.global_variables() if variables is None else variables
        self.variables = list(() if variables is None else variables)
        if any(map(is_shard, self.variables)):
            raise UsageError("an elastic state cannot hold sharded embedding tables")
        #: Each with the number of variables that it has so far.
        self._roundel_optimizers = [
            (each, len(_variables_of(each))) for each in _optimizers_among(self.variables)
        ]
        super().__init__(**kwargs)

    def _roundel_check_complete(self) -> None:
        held = set(map(id, self.variables))
        for optimizer, count in self._roundel_optimizers:
            if not held.issuperset(map(id, _variables_of(optimizer)[count:])):
                raise UsageError(
                    f"{type(optimizer).__name__} has made variables that the state lacks, and that "
                    "a restart would lose; call optimizer.build(model.trainable_variables) before "
                    "listing its variables for TensorFlowState"
                )

    def _roundel_read(self) -> list[Any]:
        if self.session is not None:
            return [np.asarray(each) for each in self.session.run(list(self.variables))]
        return [np.asarray(tf.convert_to_tensor(each)) for each in self.variables]

    def _roundel_write(self, values: list[Any]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            if self.session is None:
                variable.assign(value)
            else:  # Unlike `assign`, this adds nothing to the graph.
                self.session.run(variable.initializer, {variable.initializer.inputs[1]: value})

"""Elastic training for TensorFlow. See docs/elastic.md."""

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
        super().__init__(**kwargs)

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

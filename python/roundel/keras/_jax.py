"""Keras' JAX back end."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.extend

from roundel import jax as collectives
from roundel.errors import UsageError
from roundel.jax._ordering import is_staging
from roundel.keras._dense_reducer import DenseReducer
from roundel.keras._multi_backend import *  # noqa: F403
from roundel.keras._version import keras

join = collectives.join


class Reducer(DenseReducer):
    collectives: ClassVar[Any] = collectives

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self.compression, "wire"):
            raise UsageError(
                f"compression must be Compression.none, fp16 or bf16, not {self.compression!r}"
            )


def untraced(function: Any) -> Any:
    return function


def is_eager() -> bool:
    return not is_staging()


def current_trace() -> object:
    return jax.extend.core.get_opaque_trace_state() if is_staging() else None


def update_variables(model: Any) -> None:
    """During an epoch the variables are empty until they are asked for."""
    model.jax_state_sync()


def read_metric_variable(model: Any, variable: Any) -> Any:
    """Spares a step the cost of `update_variables`."""
    if model._jax_state_synced or not model._jax_state:
        return variable
    index = list(map(id, model.metrics_variables)).index(id(variable))
    return model._jax_state["metrics_variables"][index]


def dense(gradient: Any) -> Any:
    return gradient


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond` traces both branches, which must then not assign to variables."""
    if isinstance(predicate, jax.core.Tracer):
        return jax.lax.cond(predicate, if_true, if_false)
    return if_true() if predicate else if_false()


def on_value(collective: str, value: Any, **arguments: Any) -> Any:
    array = jax.numpy.asarray(value.value if isinstance(value, keras.Variable) else value)
    return getattr(collectives, collective)(array, **arguments)

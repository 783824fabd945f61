"""What the PyTorch and JAX back ends share: `fit` builds everything before training begins."""

import contextlib
from collections.abc import Callable
from typing import Any

from roundel.keras._version import keras

__all__ = ["before_first_step", "can_compile", "new_zeros", "outside_trace", "zeros_like"]

outside_trace = contextlib.nullcontext


def can_compile() -> bool:
    return True


def zeros_like(variable: Any) -> Any:
    return keras.ops.zeros(variable.shape, variable.dtype)


def new_zeros(shape: Any, dtype: Any) -> Any:
    return keras.Variable("zeros", shape, dtype, trainable=False, name="accumulated")


def before_first_step(
    model: Any,
    build: Callable[[], None],
    variables: Callable[[], list[Any]],
    action: Callable[[], None],
) -> None:
    action()

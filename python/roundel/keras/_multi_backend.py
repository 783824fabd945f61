"""What the PyTorch and JAX back ends share: `fit` builds everything before training begins."""

import contextlib
from collections.abc import Callable
from typing import Any

from roundel.basics import ProcessSet
from roundel.keras._version import keras

__all__ = [
    "all_true",
    "before_first_step",
    "can_compile",
    "cast",
    "is_kept_apart",
    "is_taken_as_reduced",
    "new_zeros",
    "outside_trace",
    "scaled",
    "shape_of",
    "zeros_like",
]

outside_trace = contextlib.nullcontext
all_true = keras.ops.all
cast = keras.ops.cast


def can_compile() -> bool:
    return True


def is_kept_apart(variable: Any, process_set: ProcessSet) -> bool:
    return False


def is_taken_as_reduced(gradient: Any, variable: Any) -> bool | None:
    return None


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "shape", ()))


def scaled(gradient: Any, factor: Any) -> Any:
    return gradient * cast(factor, gradient.dtype)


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

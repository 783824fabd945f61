"""The optimizers and variables of Keras 3."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from roundel.errors import UsageError
from roundel.keras._steps import Steps
from roundel.keras._version import keras

OPTIMIZERS: Any = (keras.optimizers.Optimizer,)
LOSS_SCALERS: Any = (keras.optimizers.LossScaleOptimizer,)

flatten = keras.tree.flatten


def apply(
    reduction: Steps,
    optimizer: Any,
    grads: Sequence[Any],
    trainable_variables: Sequence[Any] | None = None,
) -> None:
    # Without variables Keras' own `apply` has either nothing to do or an error to raise.
    if len(grads) == 0 or (trainable_variables is None and not optimizer.built):
        type(optimizer).apply(optimizer, grads, trainable_variables)
        return
    given = optimizer._trainable_variables if trainable_variables is None else trainable_variables
    variables = list(given)
    reduction.step(
        optimizer,
        grads,
        variables,
        lambda ready: type(optimizer).apply(optimizer, ready, variables),
    )


def stateless_apply(
    reduction: Steps,
    optimizer: Any,
    optimizer_variables: Sequence[Any],
    grads: Sequence[Any],
    trainable_variables: Sequence[Any],
) -> Any:
    """A loss scaler's `stateless_apply` does not go through its `apply`."""
    plain = type(optimizer).stateless_apply
    if not optimizer.built or len(optimizer_variables) != len(optimizer.variables):
        return plain(optimizer, optimizer_variables, grads, trainable_variables)  # Raises.
    return reduction.stateless_step(
        optimizer,
        optimizer_variables,
        grads,
        trainable_variables,
        lambda state, ready: plain(optimizer, state, ready, trainable_variables),
    )


#: What replaces the optimizer's methods of the same names.
METHODS: tuple[Any, ...] = (apply, stateless_apply)


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(list(variables))


def is_built(optimizer: Any) -> bool:
    return bool(optimizer.built)


def rate_variable(optimizer: Any) -> Any:
    """Or else the schedule."""
    return getattr(optimizer, "inner_optimizer", optimizer)._learning_rate


def resume_point(model: Any, steps: int | None) -> tuple[int, int]:
    """The epoch and batch from which a restored backup makes `fit` go on."""
    return getattr(model, "_initial_epoch", None) or 0, 0


@contextlib.contextmanager
def resuming_at(model: Any, point: tuple[int, int]) -> Iterator[None]:
    before, model._initial_epoch = model._initial_epoch, point[0]
    try:
        yield
    finally:
        model._initial_epoch = before


def trains(optimizer: Any, weight: Any) -> bool:
    return optimizer._var_key(weight) in optimizer._trainable_variables_indices


def rename(optimizer: Any, name: str) -> None:
    optimizer.name = name


def state_of(optimizer: Any, weights: Sequence[Any], local: Sequence[Any] = ()) -> list[Any]:
    """The optimizer's variables, less those that serve the `local` ones among the `weights`."""
    # Keras links an optimizer's variable to the weight it serves only by its name.
    prefixes = tuple(variable.path.replace("/", "_") + "_" for variable in local)
    return [variable for variable in optimizer.variables if not variable.name.startswith(prefixes)]


def velocities(optimizer: Any) -> list[Any]:
    """The variables that hold past gradients multiplied by the learning rate."""
    if not isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop):
        return []
    return [each for each in optimizer.variables if each.name.endswith("_momentum")]


def legacy_optimizers() -> dict[str, type]:
    raise UsageError("legacy_opts asks for Keras 2 optimizers, which Keras 3 does not have")


def is_variable(candidate: Any) -> bool:
    return isinstance(candidate, keras.Variable)


def name_of(variable: Any) -> str:
    return str(getattr(variable, "path", variable.name))


def read(value: Any) -> Any:
    """The value of a variable or tensor, as an array."""
    return np.asarray(keras.ops.convert_to_numpy(value))


def write(variable: Any, value: Any) -> None:
    variable.assign(value)


def scale(variable: Any, factor: float) -> None:
    variable.assign(variable * factor)


def set_learning_rate(optimizer: Any, rate: float) -> None:
    optimizer.learning_rate = rate

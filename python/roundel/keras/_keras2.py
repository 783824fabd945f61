"""The optimizers and variables of Keras 2, which has two unrelated families of optimizers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from roundel.keras import _compat
from roundel.keras._steps import Steps
from roundel.keras._version import keras

_LEGACY = keras.optimizers.legacy.Optimizer

OPTIMIZERS: Any = (keras.optimizers.Optimizer, _LEGACY)
# The public class only chooses among these.
LOSS_SCALERS: Any = tuple(keras.mixed_precision.LossScaleOptimizer.__subclasses__())

flatten = tf.nest.flatten

_Pairs = list[tuple[Any, Any]]


def apply_gradients(
    reduction: Steps, optimizer: Any, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    plain = type(optimizer).apply_gradients
    pairs = list(grads_and_vars)
    if not pairs:
        return plain(optimizer, pairs, *args, **kwargs)
    gradients, variables = map(list, zip(*pairs, strict=True))

    def apply(ready: Sequence[Any]) -> Any:
        return plain(optimizer, list(zip(ready, variables, strict=True)), *args, **kwargs)

    return reduction.step(optimizer, gradients, variables, apply)


def minimize(reduction: Steps, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    with reduction.leaving_it_to_apply():
        return type(optimizer).minimize(optimizer, *args, **kwargs)


def _computed(reduction: Steps, plain: Any, *args: Any, **kwargs: Any) -> _Pairs:
    with reduction.leaving_it_to_apply():
        pairs = list(plain(*args, **kwargs))
    variables = [variable for _, variable in pairs]
    reduced = reduction.on_computed([gradient for gradient, _ in pairs], variables)
    return list(zip(reduced, variables, strict=True))


def compute_gradients(reduction: Steps, optimizer: Any, *args: Any, **kwargs: Any) -> _Pairs:
    return _computed(reduction, type(optimizer).compute_gradients, optimizer, *args, **kwargs)


def _compute_gradients(reduction: Steps, optimizer: Any, *args: Any, **kwargs: Any) -> _Pairs:
    return _computed(reduction, type(optimizer)._compute_gradients, optimizer, *args, **kwargs)


def get_gradients(reduction: Steps, optimizer: Any, loss: Any, params: Any) -> list[Any]:
    with reduction.leaving_it_to_apply():
        gradients = type(optimizer).get_gradients(optimizer, loss, params)
    return reduction.on_computed(gradients, tf.nest.flatten(params))


#: What replaces the optimizer's methods of the same names, where it has them.
METHODS: tuple[Any, ...] = (
    apply_gradients,
    minimize,
    compute_gradients,
    _compute_gradients,
    get_gradients,
)


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    if isinstance(optimizer, _LEGACY):
        optimizer._create_all_weights(variables)
    else:
        optimizer.build(variables)


def is_built(optimizer: Any) -> bool:
    _compat.TRAINING.require()
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if isinstance(optimizer, _LEGACY):
        return bool(optimizer._slots or read(optimizer.iterations))
    return bool(getattr(optimizer, "_built", False))


def rate_variable(optimizer: Any) -> Any:
    """Or else the schedule."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if isinstance(optimizer, _LEGACY):
        return getattr(optimizer, "learning_rate", None)
    return optimizer._learning_rate


def resume_point(model: Any, steps: int | None) -> tuple[int, int]:
    """The epoch and batch from which a restored backup makes `fit` go on."""
    if getattr(model, "_training_state", None) is None:
        return 0, 0
    epoch, batch = model._maybe_load_initial_counters_from_ckpt(steps or 0, 0)
    return int(epoch), int(batch)


@contextlib.contextmanager
def resuming_at(model: Any, point: tuple[int, int]) -> Iterator[None]:
    vars(model)["_maybe_load_initial_counters_from_ckpt"] = lambda *_: point
    try:
        yield
    finally:
        del vars(model)["_maybe_load_initial_counters_from_ckpt"]


def trains(optimizer: Any, weight: Any) -> bool:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    # A legacy optimizer does not record which weights it serves.
    return isinstance(optimizer, _LEGACY) or weight._unique_id in vars(optimizer).get(
        "_index_dict", ()
    )


def rename(optimizer: Any, name: str) -> None:
    setattr(optimizer, "_name" if isinstance(optimizer, _LEGACY) else "name", name)


def state_of(optimizer: Any, weights: Sequence[Any], local: Sequence[Any] = ()) -> list[Any]:
    """The optimizer's variables, less those that serve the `local` ones among the `weights`."""
    if isinstance(optimizer, LOSS_SCALERS):
        scale = [optimizer._loss_scale.current_loss_scale] if optimizer.dynamic else []
        counter = [optimizer.dynamic_counter] if optimizer.dynamic else []
        return scale + counter + state_of(optimizer.inner_optimizer, weights, local)
    if not isinstance(optimizer, _LEGACY):
        # Keras links an optimizer's variable to the weight it serves only by its name.
        suffixes = tuple("/" + variable.name for variable in local)
        state = [optimizer._learning_rate, *optimizer.variables]
        return [each for each in state if is_variable(each) and not each.name.endswith(suffixes)]

    # `variables()` is in order of creation, which differs on a rank that loaded a checkpoint.
    skipped = {id(variable) for variable in local}
    slots = [
        slot
        for weight in weights
        if id(weight) not in skipped
        for _, slot in sorted(optimizer._slots.get(weight._unique_id, {}).items())
    ]
    settings = [optimizer._get_hyper(name) for name in sorted(optimizer._hyper)]
    return [optimizer.iterations, *filter(is_variable, settings), *slots]


def velocities(optimizer: Any) -> list[Any]:
    """The variables that hold past gradients multiplied by the learning rate."""
    new, legacy = keras.optimizers, keras.optimizers.legacy
    if isinstance(optimizer, legacy.SGD | legacy.RMSprop):
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    if isinstance(optimizer, new.SGD | new.RMSprop):
        return list(getattr(optimizer, "momentums", getattr(optimizer, "_momentums", ())))
    return []


def legacy_optimizers() -> dict[str, type]:
    """The legacy classes, under the names that Keras looks up when it loads a model."""
    classes = [each for each in vars(keras.optimizers.legacy).values() if isinstance(each, type)]
    return {name: each for each in classes for name in (each.__name__, each.__name__.lower())}


def is_variable(candidate: Any) -> bool:
    return isinstance(candidate, tf.Variable)


def name_of(variable: Any) -> str:
    return str(variable.name)


def read(value: Any) -> Any:
    """The value of a variable or tensor, as an array."""
    return np.asarray(keras.backend.get_value(value))


def write(variable: Any, value: Any) -> None:
    keras.backend.set_value(variable, value)


def scale(variable: Any, factor: float) -> None:
    if tf.executing_eagerly():
        variable.assign(variable * factor)
    else:
        write(variable, read(variable) * factor)


def set_learning_rate(optimizer: Any, rate: float) -> None:
    if is_variable(optimizer.learning_rate) and isinstance(optimizer, _LEGACY):
        write(optimizer.learning_rate, rate)  # Unlike the setter, this works in TF1 graphs.
    else:
        optimizer.learning_rate = rate

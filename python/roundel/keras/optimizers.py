"""Optimizers for large batches, on any back end of Keras 3."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from roundel.errors import UsageError
from roundel.keras import _compat
from roundel.keras._version import IS_KERAS_3, keras

__all__ = ["LARS"]

#: Layers give these names to their weights. Those of attention and of a GRU have several axes.
_SPARED_ROLES = "bias", "gamma", "beta", "scale"


def _checked(name: str, value: float, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or not 0 <= value <= most:
        bounds = "of at least 0" if most == math.inf else f"from 0 to {most}"
        raise UsageError(f"{name} must be a number {bounds}, not {value!r}")
    return float(value)


def _norm(tensor: Any) -> Any:
    return keras.ops.sqrt(keras.ops.sum(keras.ops.square(tensor)))


class LARS(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Momentum with layer-wise adaptive rate scaling. For weights w with gradient g:

        trust = eta * |w| / (|g| + weight_decay * |w| + epsilon), or 1 if a norm is 0
        update = learning_rate * trust * (g + weight_decay * w)
        velocity = momentum * velocity - update
        w += velocity, or with `nesterov`, w += momentum * velocity - update

    Biases and the scales and offsets of normalisation layers get `update = learning_rate * g`, as
    do weights with sparse gradients. `exclude` puts in place of the first two the weights whose
    path contains one of its strings. An `epsilon` of 0 stands for `keras.config.epsilon()`.
    Other arguments, such as `clipnorm` and `use_ema`, are those of every Keras optimizer.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.9,
        weight_decay: float | None = 0.0002,
        eta: float = 0.001,
        epsilon: float = 0.0,
        nesterov: bool = False,
        exclude: Iterable[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if not IS_KERAS_3:
            raise UsageError("LARS needs Keras 3")
        _compat.LARS.require()
        if isinstance(learning_rate, numbers.Real):
            learning_rate = _checked("learning_rate", float(learning_rate))
        decay = _checked("weight_decay", 0.0 if weight_decay is None else weight_decay)
        super().__init__(learning_rate=learning_rate, weight_decay=decay, **kwargs)
        self.momentum = _checked("momentum", momentum, most=1)
        self.eta = _checked("eta", eta)
        self.epsilon = _checked("epsilon", epsilon)
        self.nesterov = nesterov
        parts = (exclude,) if isinstance(exclude, str) else exclude
        self.exclude = None if parts is None else tuple(parts)

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self.velocities = [self.add_variable_from_reference(each, "momentum") for each in variables]
        # Decided here, because TensorFlow hands `update_step` variables that have no path.
        self._adapts = tuple(not self._spares(each) for each in variables)

    def _spares(self, variable: Any) -> bool:
        path = getattr(variable, "path", variable.name)
        if self.exclude is not None:
            return any(part in path for part in self.exclude)
        layer, _, role = path.partition(":")[0].rpartition("/")
        is_vector_of_layer = bool(layer) and len(variable.shape) <= 1 and role != "kernel"
        return role in _SPARED_ROLES or is_vector_of_layer

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        """Keras would decay the weights apart from the update, without the trust ratio."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        ops = keras.ops
        index = self._get_variable_index(variable)
        weights = ops.convert_to_tensor(variable)
        rate = ops.cast(learning_rate, variable.dtype)
        is_sparse = hasattr(gradient, "dense_shape")
        gradient = ops.cast(gradient, variable.dtype)
        if is_sparse:
            gradient = ops.add(ops.zeros_like(weights), gradient)
        elif self._adapts[index]:
            decay = self.weight_decay if self._use_weight_decay(variable) else 0.0
            rate = rate * self._trust(_norm(weights), _norm(gradient), decay)
            gradient = gradient + decay * weights

        update = rate * gradient
        velocity = self.momentum * ops.convert_to_tensor(self.velocities[index]) - update
        self.assign(self.velocities[index], velocity)
        self.assign_add(variable, self.momentum * velocity - update if self.nesterov else velocity)

    def _trust(self, weight_norm: Any, gradient_norm: Any, decay: float) -> Any:
        epsilon = self.epsilon or keras.config.epsilon()
        ratio = self.eta * weight_norm / (gradient_norm + decay * weight_norm + epsilon)
        return keras.ops.where(keras.ops.minimum(weight_norm, gradient_norm) > 0, ratio, 1.0)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "momentum": self.momentum,
            "eta": self.eta,
            "epsilon": self.epsilon,
            "nesterov": self.nesterov,
            "exclude": None if self.exclude is None else list(self.exclude),
        }


if IS_KERAS_3:
    keras.saving.register_keras_serializable(package="roundel")(LARS)

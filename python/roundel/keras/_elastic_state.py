"""The elastic state of a Keras model."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from roundel.elastic._randomness import Source
from roundel.elastic._state import VariablesState
from roundel.errors import UsageError
from roundel.keras import _compat
from roundel.keras._backend import backend, dialect
from roundel.keras._preprocessing import apply_statistics
from roundel.keras._reduction import Reduction, optimizers_of
from roundel.keras._replicas import shared_variables
from roundel.keras._version import BACKEND, IS_KERAS_3
from roundel.sharded_tables import is_shard


def _view(variable: Any) -> Any:
    """On TensorFlow this avoids a copy, of which a snapshot makes its own."""
    if IS_KERAS_3 and BACKEND == "tensorflow" and dialect.is_variable(variable):
        return np.asarray(variable.value.value())
    return dialect.read(variable)


class TensorFlowKerasState(VariablesState):
    """A model's weights, its optimizer's state, and an attribute for each keyword.

    The optimizer is by default the one that the model was compiled with. `backend` has no effect.
    """

    #: `fit` may end each epoch amid an update, and then no commit could wait for one.
    _roundel_is_ending_epoch = False

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        _compat.TRAINING.require()
        _compat.ELASTIC.require()
        if not model.built:
            raise UsageError(
                "Model must be built first. Run `model.build(input_shape)`, or give it an Input."
            )
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        optimizers = self._roundel_optimizers()
        # A new process needs the variables that it is to restore before it has taken a step.
        if len(optimizers) == 1:
            dialect.build(optimizers[0], model.trainable_variables)
        elif not all(getattr(each, "built", True) for each in optimizers):
            warnings.warn(
                "build the model's optimizers before its state, or a restart cannot restore them",
                stacklevel=2,
            )
        super().__init__(**kwargs)

    def _roundel_optimizers(self) -> list[Any]:
        compiled = getattr(self.model, "optimizer", None)
        others = [each for each in optimizers_of(self.model) if each is not compiled]
        chosen = [each for each in (self.optimizer, *others) if each is not None]
        return list({id(each): each for each in chosen}.values())

    def _roundel_variables(self) -> list[Any]:
        backend.update_variables(self.model)
        if any(map(is_shard, self.model.weights)):
            raise UsageError("an elastic state cannot hold sharded embedding tables")
        return shared_variables(self._roundel_optimizers(), self.model.weights, ())

    def _roundel_read(self) -> list[Any]:
        return [_view(each) for each in self._roundel_variables()]

    def _roundel_write(self, values: list[Any]) -> None:
        for variable, value in zip(self._roundel_variables(), values, strict=True):
            dialect.write(variable, value)
        apply_statistics(self.model)
        for reduction in filter(None, map(Reduction.of, self._roundel_optimizers())):
            # Sums of gradients are a rank's own, and belong to other weights.
            for total in reduction.accumulator.variables[1:] if reduction.accumulator else ():
                dialect.write(total, np.zeros_like(dialect.read(total)))

    def _roundel_has_summed_gradients(self) -> bool:
        reductions = filter(None, map(Reduction.of, self._roundel_optimizers()))
        counts = [each.accumulator.passes for each in reductions if each.accumulator]
        if counts:
            backend.update_variables(self.model)
        return any(dialect.read(each) > 0 for each in counts)

    def _roundel_check_complete(self) -> None:
        if not self._roundel_is_ending_epoch:
            super()._roundel_check_complete()

    def _roundel_randomness(self) -> Mapping[str, Source]:
        if not IS_KERAS_3:
            return super()._roundel_randomness()
        weights = set(map(id, self.model.weights))
        shared = importlib.import_module(_compat.SEEDS).global_seed_generator()
        seeds = [shared.state, *(each for each in self.model.variables if id(each) not in weights)]

        def write(values: list[Any]) -> None:
            for seed, value in zip(seeds, values, strict=False):
                dialect.write(seed, value)

        own = Source(lambda: [_view(each) for each in seeds], write)
        return {**super()._roundel_randomness(), "keras": own}


class KerasState(TensorFlowKerasState):
    """A model's weights, its optimizer's state, and an attribute for each keyword."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)

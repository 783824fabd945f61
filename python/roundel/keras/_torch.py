"""Keras' PyTorch back end."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

import roundel
from roundel import torch as collectives
from roundel.keras._dense_reducer import DenseReducer
from roundel.keras._multi_backend import *  # noqa: F403
from roundel.keras._version import keras
from roundel.torch import reducer
from roundel.torch.compression import wire_of
from roundel.torch.gradient_allreduce import GradientAllreduce

#: Keeps `torch.compile` out of a function.
untraced = torch.compiler.disable
join = collectives.join


class Reducer(DenseReducer):
    collectives: ClassVar[Any] = collectives
    #: Set while Keras' own training step runs, whose gradients it reduces as they are computed.
    _watcher: reducer.Reducer | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        wire_of(self.compression)

    def prepare_to_train(self, model: Any, accumulates: bool) -> None:
        """Only Keras' own step is known to apply every pass's gradients, and as they were."""
        is_own_step = getattr(model.train_step, "__func__", None) is keras.Model.train_step
        if not is_own_step or model.jit_compile or accumulates or self.groups is not None:
            return
        allreduce = GradientAllreduce(
            self.process_set, self.op, self.compression, self.gradient_predivide_factor, False
        )
        values = [each.value for each in model.trainable_weights]
        if self.member_count() == 1 or not allreduce.gains_from_overlap(values):
            return
        watcher = reducer.Reducer(allreduce, passes_per_step=1)
        watcher.paused = True
        train_function = model.train_function

        def train_with_overlap(data: Any) -> Any:
            self._watcher, watcher.paused = watcher, False
            try:
                return train_function(data)
            finally:
                self._watcher, watcher.paused = None, True
                watcher.reset()

        model.train_function = train_with_overlap

    def _reduce_shared(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        watcher = self._watcher
        if watcher is None:
            return super()._reduce_shared(gradients, sources)
        values = [each.value for each in sources]
        if list(map(id, values)) != list(map(id, watcher.parameters)):
            watcher.follow(values)
        watcher.finish()
        watcher.reset()
        return [None if each.grad is None else dense(each.grad) for each in values]

    def _for_sending(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        """A weight that only some ranks used gets zeros from the rest."""
        used = np.array([each is not None for each in gradients], np.uint8)
        roundel.allreduce_(used, op=roundel.Max, process_set=self.process_set)
        sent = [None if each is None else dense(each) for each in gradients]
        for index in np.flatnonzero(used):
            if sent[index] is None:
                sent[index] = torch.zeros_like(sources[index].value)
        return sent


def is_eager() -> bool:
    return True


def current_trace() -> object:
    return None


def update_variables(model: Any) -> None:
    """They are always up to date."""


def read_metric_variable(model: Any, variable: Any) -> Any:
    return variable


def dense(gradient: Any) -> Any:
    return gradient.detach().to_dense()


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return if_true() if predicate else if_false()


def on_value(collective: str, value: Any, **arguments: Any) -> Any:
    tensor = value.value.detach() if isinstance(value, keras.Variable) else torch.as_tensor(value)
    return getattr(collectives, collective)(tensor, **arguments)

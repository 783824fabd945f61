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
from roundel.torch.compression import wire_of

join = roundel.join

#: Keeps `torch.compile` out of a function.
untraced = torch.compiler.disable


class Reducer(DenseReducer):
    collectives: ClassVar[Any] = collectives

    def __post_init__(self) -> None:
        super().__post_init__()
        wire_of(self.compression)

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


def dense(gradient: Any) -> Any:
    return gradient.detach().to_dense()


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return if_true() if predicate else if_false()


def on_value(collective: str, value: Any, **arguments: Any) -> Any:
    tensor = value.value.detach() if isinstance(value, keras.Variable) else torch.as_tensor(value)
    return getattr(collectives, collective)(tensor, **arguments)

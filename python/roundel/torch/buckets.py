"""Chooses the gradients that travel together while a backward pass goes on."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from roundel._core import collectives
from roundel._core.gradient_plan import fill_buckets
from roundel.options import Max
from roundel.process_sets import ProcessSet
from roundel.torch.complex_pairs import from_pairs
from roundel.torch.early_buckets import key_of
from roundel.torch.interception import has_aliases, unobserved

_NEVER = np.iinfo(np.int32).max


class Bucket(NamedTuple):
    key: int
    positions: list[int]


def can_send_early(gradient: Tensor | None, is_unseen: bool = False) -> bool:
    """A change through another tensor of the same memory could go unnoticed.

    Autograd itself still has one of a new gradient that no hook of the script's has seen.
    """
    with unobserved():
        if gradient is None or gradient.layout is not torch.strided:
            return False
        return (is_unseen and gradient._version == 0) or not has_aliases(gradient)


class BucketPlan:
    """The buckets of the next pass follow from the order of the last, on the slowest rank.

    They depend on nothing earlier, so a rank that has missed steps in `join` catches up in one.
    """

    def __init__(self, serial: int, parameters: list[Tensor]) -> None:
        self.buckets: list[Bucket] = []
        self._serial = serial
        self._parameters = parameters
        self._turns = np.full(len(parameters), _NEVER, np.int32)

    def start_revising(self, process_set: ProcessSet, order: list[int]) -> Callable[[], bool]:
        """Returns the function that finishes, and says whether the buckets have changed."""
        turns = np.full_like(self._turns, _NEVER)
        for turn, position in enumerate(order):
            if can_send_early(self._parameters[position].grad):
                turns[position] = turn
        # With reentrant checkpoints, a gradient may arrive in parts.
        turns[np.bincount(np.array(order, np.intp), minlength=len(turns)) > 1] = _NEVER
        handle = collectives.allreduce_async_(
            turns, name="roundel.gradients.order", op=Max, process_set=process_set
        )

        def finish() -> bool:
            handle.wait()
            if np.array_equal(turns, self._turns):
                return False
            self._turns = turns
            self.buckets = self._fill()
            return True

        return finish

    def _fill(self) -> list[Bucket]:
        order = np.argsort(self._turns, kind="stable").tolist()
        sizes = {i: self._parameters[i].nbytes for i in order if self._turns[i] != _NEVER}
        buckets = []
        # The last is full only as the pass ends, when it can be reduced in place.
        for positions in fill_buckets(sizes)[:-1]:
            by_device = defaultdict(list)
            for position in positions:
                by_device[self._parameters[position].device].append(position)
            buckets += [Bucket(key_of((self._serial, each)), each) for each in by_device.values()]
        return buckets


def store_gradient(parameter: Tensor, reduced: Tensor) -> Tensor:
    """Returns the parameter's gradient, which then has the values of `reduced`."""
    gradient = parameter.grad
    reduced = from_pairs(reduced, gradient)
    # One that nothing was ever added to is this pass's own, and so nobody relies on its address.
    is_new = gradient._version == 0 and not gradient.requires_grad and type(gradient) is Tensor
    if is_new and gradient.stride() == reduced.stride():
        gradient.data = reduced
    else:
        gradient.data.copy_(reduced)
    return gradient

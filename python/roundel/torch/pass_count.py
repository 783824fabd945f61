"""Counts the backward passes whose gradients an optimizer's parameters hold."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from roundel.torch.interception import unobserved


class _Sample(NamedTuple):
    """One gradient as a pass left it. It shows whether `model.zero_grad()` was called since."""

    position: int
    gradient: Tensor
    version: int


class PassCount:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.value = 0
        self._parameters = parameters
        self._sample: _Sample | None = None

    def restart(self, value: int = 0) -> None:
        self.value = value
        self._sample = None

    def were_cleared(self, reached: Collection[int] = ()) -> bool:
        """Since the last pass ended. The one that is running may have `reached` some."""
        if self._sample is None:
            return False
        position, gradient, version = self._sample
        with unobserved():
            is_as_expected = gradient._version == version + (position in reached)
        return self._parameters[position].grad is not gradient or not is_as_expected

    def with_pass(self, reached: Collection[int]) -> int:
        """The count once the current pass has ended."""
        return 1 if self.were_cleared(reached) else self.value + 1

    @contextmanager
    def tolerating_writes(self) -> Iterator[None]:
        """For writes that are known not to clear the gradients."""
        sample = None if self.were_cleared() else self._sample
        yield
        if sample is not None:
            self.note_sample([sample.position])

    def note_sample(self, reached: Collection[int]) -> None:
        self._sample = None
        for position in reached:
            gradient = self._parameters[position].grad
            # Only a dense gradient is always accumulated in place.
            if gradient is not None and not gradient.is_sparse:
                with unobserved():
                    self._sample = _Sample(position, gradient, gradient._version)
                return

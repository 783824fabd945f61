"""Finds a reduction whose result some ranks have cleared, and others are about to step with.

That comes of a backward pass that one rank runs for another purpose, such as a saliency map. It is
reduced with the others' next pass, and in place, so their own gradients cannot be had back. The
replicas stay equal, and no other check would notice.
"""

from collections.abc import Iterable

from torch import Tensor

from roundel.errors import MismatchError
from roundel.torch import voting


class Discards:
    """What this rank has done with one optimizer's reductions since the ranks last met."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        #: A parameter, and its gradient from the last reduction.
        self._kept: tuple[Tensor, Tensor] | None = None
        self._has_discarded = False
        self._abstains = False

    def note_kept(self, parameters: Iterable[Tensor], reduced: Iterable[Tensor | None]) -> None:
        self._kept = None
        for parameter, gradient in zip(parameters, reduced, strict=True):
            # Only a dense gradient is accumulated in place.
            if gradient is not None and not gradient.is_sparse:
                self._kept = parameter, gradient
                return

    def note_cleared(self) -> None:
        self._has_discarded |= self._kept is not None
        self._kept = None

    def abstain(self) -> None:
        """For a rank that cannot tell, as when it has only stood in."""
        self._abstains, self._kept = True, None

    def look(self, after_pass: bool) -> None:
        """Notices `model.zero_grad()`, of which no optimizer is told."""
        if self._kept is None:
            return
        parameter, gradient = self._kept
        if parameter.grad is gradient:
            return
        # A pass that creates a graph replaces gradients, and so may the script before a step.
        if parameter.grad is None or (after_pass and not parameter.grad.requires_grad):
            self.note_cleared()
        else:
            self.abstain()

    def flags(self) -> list[int]:
        if self._has_discarded:
            return [voting.HAS_DISCARDED]
        return [] if self._abstains or self._kept is None else [voting.HAS_KEPT_ALL]

    def check(self, votes: bytearray) -> None:
        """Takes the vote in which all ranks have met."""
        has_discarded = self._has_discarded
        self.restart()
        if votes[voting.HAS_DISCARDED] and votes[voting.HAS_KEPT_ALL]:
            raise MismatchError(
                f"{'this' if has_discarded else 'another'} rank has cleared the gradients of a "
                "backward pass, but they were reduced with those that the next step is to use. "
                "Take a gradient that is not for training, as for a saliency map, with "
                "torch.autograd.grad. To skip a batch on one rank, leave out its backward() and "
                "still call step()"
            )

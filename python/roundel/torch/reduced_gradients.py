"""Keeps track of which of an optimizer's gradients are the results of a reduction."""

import operator
from collections.abc import Iterator

from torch import Tensor

from roundel._native import checks_replicas
from roundel.torch import shards
from roundel.torch.gradient_check import ABSENT, IN_PLACE, NO_PROBE, REPLACED, probe_of
from roundel.torch.interception import unobserved

_gradient_of = operator.attrgetter("grad")


class ReducedGradients:
    """A gradient counts as reduced for as long as its parameter has the same object."""

    def __init__(self, parameters: list[Tensor]) -> None:
        #: By parameter, the gradient that is known to be reduced.
        self.known: list[Tensor | None] = [None] * len(parameters)
        self._parameters = parameters
        self._smallest_first = sorted(range(len(parameters)), key=lambda i: parameters[i].numel())

    def forget(self) -> None:
        self.known = [None] * len(self._parameters)

    def adopt(self, other: "ReducedGradients") -> None:
        """Takes over what the other knows of the parameters that they have in common."""
        theirs = dict(zip(map(id, other._parameters), other.known, strict=True))
        self.known = list(map(theirs.get, map(id, self._parameters), self.known))

    def current(self) -> list[Tensor | None]:
        """The parameters' gradients, reduced or not."""
        return list(map(_gradient_of, self._parameters))

    def are_all(self) -> bool:
        return all(map(operator.is_, map(_gradient_of, self._parameters), self.known))

    def own(self) -> list[Tensor | None]:
        """The parameters' gradients, with None for those that are reduced."""
        return [None if gradient is reduced else gradient for gradient, reduced in self._pairs()]

    def unreduced_parameters(self) -> list[Tensor]:
        pairs = zip(self._parameters, self.known, strict=True)
        return [parameter for parameter, reduced in pairs if parameter.grad is not reduced]

    def fates(self) -> list[int]:
        return [
            ABSENT if own is None or reduced is None else IN_PLACE if own is reduced else REPLACED
            for own, reduced in self._pairs()
        ]

    def probe(self) -> bytes:
        """Reading a device makes the host wait, which with shards it does in any case."""
        if not self._parameters or not checks_replicas():
            return NO_PROBE
        if not (self._parameters[0].is_cpu or shards.layers):
            return NO_PROBE
        reduced = (i for i in self._smallest_first if self.known[i] is not None)
        return probe_of(self._parameters[position].grad for position in reduced)

    def are_blank(self) -> bool:
        """Whether all are absent or zero. Looking on a device would make the host wait."""
        gradients = (self._parameters[position].grad for position in self._smallest_first)
        with unobserved():
            return all(
                each is None or (each.is_cpu and not each.is_sparse and not each.any())
                for each in gradients
            )

    def make_own(self, share: float) -> None:
        """Turns them into this rank's part of them, to which more can be added."""
        with unobserved():
            for gradient, reduced in self._pairs():
                if reduced is not None and gradient is not None:
                    gradient.data.mul_(share)
        self.forget()

    def _pairs(self) -> Iterator[tuple[Tensor | None, Tensor | None]]:
        return zip(map(_gradient_of, self._parameters), self.known, strict=True)

"""Decides which member owns which elements of each parameter."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from roundel.errors import UsageError

#: Parameters are cut at multiples of so many elements, so that a small one stays whole.
GRANULE = 1024


class Cut(NamedTuple):
    """A parameter's elements, in the order of its memory, as consecutive parts."""

    #: By member, how many it owns.
    splits: list[int]
    #: This member's.
    own: slice
    #: From the outermost in memory, or None if the parameter is row-major.
    axes: tuple[int, ...] | None

    def flatten(self, tensor: Tensor) -> Tensor:
        """Of the parameter's shape. A view, if it is laid out as the parameter is."""
        return (tensor if self.axes is None else tensor.permute(self.axes)).reshape(-1)

    def weights_of(self, parameter: Tensor) -> Tensor:
        """A row-major view of the parameter, of any shape."""
        weights = parameter if self.axes is None else parameter.detach().permute(self.axes)
        if not weights.is_contiguous() or weights.numel() != sum(self.splits):
            raise UsageError(
                f"a parameter of shape {list(parameter.shape)} has gaps, or has changed its size "
                "or memory format since its first step, so its state cannot be sharded"
            )
        return weights

    def unflatten(self, values: Tensor, shape: torch.Size) -> Tensor:
        if self.axes is None:
            return values.view(shape)
        back = sorted(range(len(shape)), key=self.axes.__getitem__)
        return values.view([shape[axis] for axis in self.axes]).permute(back)


def axes_of(parameter: Tensor) -> tuple[int, ...] | None:
    if parameter.is_contiguous():
        return None
    return tuple(sorted(range(parameter.dim()), key=lambda axis: -parameter.stride(axis)))


def require_apart(parameters: Sequence[Tensor], names: dict[int, str]) -> None:
    """Parameters that share memory may be cut differently, and two owners would then update it."""
    placed = sorted(
        (each for each in parameters if each.numel() > 0),
        key=lambda each: (str(each.device), each.data_ptr()),
    )
    for first, second in itertools.pairwise(placed):
        end = first.data_ptr() + first.numel() * first.element_size()
        if first.device == second.device and second.data_ptr() < end:
            pair = " and ".join(repr(names.get(id(each), "unnamed")) for each in (first, second))
            raise UsageError(
                f"the parameters {pair} share memory, which a sharded optimizer cannot divide; tie "
                "them by giving both modules the same Parameter"
            )


def _with_own(splits: list[int], member: int, axes: tuple[int, ...] | None) -> Cut:
    first = sum(splits[:member])
    return Cut(splits, slice(first, first + splits[member]), axes)


class Partition:
    """Members cut the same parameters in the same order, and so get the same result.

    A parameter is cut when it is first trained, so those that are frozen weigh on nobody.
    """

    def __init__(self, members: int, member: int) -> None:
        #: By the `id` of the parameter.
        self.cuts: dict[int, Cut] = {}
        #: The members that can own anything, which are those that have not joined.
        self.owners = list(range(members))
        self.member = member
        self._loads = [0] * members
        self._kept_alive: list[Tensor] = []

    def cut_of(self, parameter: Tensor) -> Cut:
        cut = self.cuts.get(id(parameter))
        if cut is None:
            cut = self.cuts[id(parameter)] = self._cut(parameter)
            self._kept_alive.append(parameter)
        return cut

    def _cut(self, parameter: Tensor) -> Cut:
        left = parameter.numel()
        each = left // GRANULE // len(self.owners) * GRANULE
        left -= each * len(self.owners)
        splits = [0] * len(self._loads)
        for member in sorted(self.owners, key=self._loads.__getitem__):
            extra = min(left, GRANULE)
            splits[member], left = each + extra, left - extra
            self._loads[member] += splits[member]
        return _with_own(splits, self.member, axes_of(parameter))

    def remove(self, member: int, heir: int) -> None:
        """Gives a member's parts to an owner next to it."""

        def merged(counts: Sequence[int]) -> list[int]:
            result = list(counts)
            result[heir], result[member] = counts[heir] + counts[member], 0
            return result

        self._loads = merged(self._loads)
        for key, cut in self.cuts.items():
            self.cuts[key] = _with_own(merged(cut.splits), self.member, cut.axes)
        self.owners.remove(member)

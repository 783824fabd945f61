"""Tells when the ranks' weights have to be compared before a sharded step.

The step gives every rank each owner's part. So it would splice unequal replicas into one model,
and leave nothing for the routine check to find.
"""

import ctypes
import operator

from torch import Tensor

_SAMPLED_BYTES = 16

_version_of = operator.attrgetter("_version")


class OutsideWrites:
    """Follows the parameters that have been stepped, which then had the same bits on all ranks."""

    def __init__(self) -> None:
        self._stepped: dict[int, Tensor] = {}
        self._versions = 0

    def _sum_of_versions(self) -> int:
        return sum(map(_version_of, self._stepped.values()))

    def were_made(self) -> bool:
        """On this rank, since the last step."""
        return self._sum_of_versions() != self._versions

    def sample(self) -> bytes:
        """It shows a write through `.data`, which no version counts.

        Reading a device would make the host wait. Indexing would take several times as long.
        """
        return b"".join(
            ctypes.string_at(each.data_ptr(), min(each.nbytes, _SAMPLED_BYTES))
            for each in self._stepped.values()
            if each.is_cpu
        )

    def has_seen(self, parameters: list[Tensor]) -> bool:
        return all(map(self._stepped.__contains__, map(id, parameters)))

    def note_step(self, parameters: list[Tensor]) -> None:
        self._stepped.update(zip(map(id, parameters), parameters, strict=True))
        self._versions = self._sum_of_versions()

    def forget(self) -> None:
        """For when ranks have missed steps, and so no longer follow the same parameters."""
        self._stepped.clear()
        self._versions = 0

"""What is fixed about a collective when it is traced."""

import dataclasses
from typing import Any, Literal

import numpy as np

from roundel._native import Collective
from roundel.options import Average
from roundel.process_sets import ProcessSet

# "reduce" is an allreduce that leaves zeros on all but the root: the gradient of a broadcast.
Kind = Literal[
    "allreduce", "reduce", "broadcast", "allgather", "alltoall", "reducescatter", "barrier"
]
# For each array, a number of rows for each member.
Rows = tuple[tuple[int, ...], ...]

# Compiled collectives run beside the Python thread. Without a name of their own they would race
# with its unnamed NumPy collectives for a place in the order.
DEFAULT_NAME = "roundel.jax"


def collective_of(kind: Kind) -> Collective:
    return Collective.ALLREDUCE if kind == "reduce" else Collective[kind.upper()]


@dataclasses.dataclass(frozen=True)
class Operation:
    kind: Kind
    name: str
    process_set: ProcessSet
    op: int = Average
    prescale: float = 1.0
    postscale: float = 1.0
    compression: int = 0
    root: int = 0
    # Alltoall: the rows sent to each member. Reducescatter: the rows that each member keeps.
    splits: Rows = ()
    # Allgather and alltoall: the rows that come from each member.
    received: Rows = ()
    # What cotangents are multiplied by before they go through the gradient's collective.
    gradient_scale: float = 1.0

    def result_shape(self, index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.received:
            return (sum(self.received[index]), *shape[1:])
        if self.splits:
            return (self.splits[index][self.process_set.group.rank], *shape[1:])
        return shape

    def restricted_to(self, indices: list[int]) -> "Operation":
        """The same operation on some of the arrays."""
        return dataclasses.replace(
            self,
            splits=self.splits and tuple(self.splits[index] for index in indices),
            received=self.received and tuple(self.received[index] for index in indices),
        )

    def attributes(self) -> dict[str, Any]:
        """As the XLA handlers take them."""
        group = self.process_set.group
        attributes: dict[str, Any] = {"name": self.name}
        # The set of all ranks is left open, so that a step outlives a change in the job's size.
        if group.id != 0:
            attributes["process_set"] = np.int64(group.id)
            attributes["ranks"] = np.array(group.ranks, np.int64)
        if self.kind in ("allreduce", "reduce", "reducescatter"):
            attributes["op"] = np.int64(self.op)
            attributes["compression"] = np.int64(self.compression)
            attributes["prescale"] = np.float64(self.prescale)
            attributes["postscale"] = np.float64(self.postscale)
        if self.kind in ("reduce", "broadcast"):
            attributes["root"] = np.int64(self.root)
        if self.splits:
            attributes["splits"] = np.array(self.splits, np.int64).ravel()
        if self.received:
            attributes["received"] = np.array(self.received, np.int64).ravel()
        return attributes

"""Gives all ranks one rank's state before their first step."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from roundel.errors import MismatchError
from roundel.keras._backend import dialect
from roundel.keras._preprocessing import broadcast_learnt
from roundel.keras._reduction import optimizers_of
from roundel.keras._replica_sync import ReplicaSync
from roundel.keras._replicas import (
    broadcast_variables,
    has_own_train_step,
    layout_of,
    optimizer_state,
    weights_of,
    without,
)
from roundel.sharded_tables import is_shard


class Start:
    """On TensorFlow, variables may come into being only when the first step is traced. What exists
    before is sent at once, for the callbacks' sake, and everything again then."""

    def __init__(self, sync: ReplicaSync, is_asked_for: bool) -> None:
        """A broadcast callback asks for all that it was not told to leave out."""
        self._sync = sync
        self._is_asked_for = is_asked_for
        self.leader = sync.root
        self.is_pending = False

    def sections(self) -> list[list[Any]]:
        """The rates, the weights and the optimizers' state."""
        replica = self._sync.replica
        if not self._is_asked_for:
            return [replica.rates(), replica.weights(), replica.state()]
        weights, local = weights_of(replica.model), replica.declared_local
        state = optimizer_state(optimizers_of(replica.model), weights, local)
        shared = [[v for v in part if not is_shard(v)] for part in (without(weights, local), state)]
        return [replica.rates(), *shared]

    def _send(self, variables: Sequence[Any]) -> None:
        broadcast_variables(variables, self.leader, self._sync.replica.process_set)

    def send_what_exists(self) -> None:
        replica = self._sync.replica
        broadcast_learnt(replica.model, self.leader, replica.process_set)
        sections = self.sections()
        reports = self._sync.points.gather((replica.is_built(), list(map(layout_of, sections))))
        by_section = zip(*(layouts for _, layouts in reports.values()), strict=True)
        agree = [all(each == layouts[0] for each in layouts) for layouts in by_section]
        self.is_pending = not all(agree) or not all(is_built for is_built, _ in reports.values())
        if self.is_pending and has_own_train_step(replica.model):
            sections = sections[:1]  # Its tape has yet to say which variables are local.
        self._send([v for part, ok in zip(sections, agree, strict=False) if ok for v in part])

    def send_everything(self) -> None:
        if not self.is_pending:
            return
        variables = [each for section in self.sections()[1:] for each in section]
        names = map(dialect.name_of, variables)
        everyone = self._sync.points.gather(list(zip(layout_of(variables), names, strict=True)))
        for member, described in everyone.items():
            for ours, theirs in zip_longest(everyone[self.leader], described):
                if ours is None or theirs is None or ours[0] != theirs[0]:
                    raise MismatchError(
                        f"the models or optimizers differ: where rank {self.leader} has "
                        f"{_described(ours)}, rank {member} has {_described(theirs)}"
                    )
        self._send(variables)
        self.is_pending = False


def _described(variable: tuple[tuple[int, ...], str] | None) -> str:
    return f"{variable[1]!r} of shape {list(variable[0])}" if variable else "no more variables"

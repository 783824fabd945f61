"""Passes on the gradients with which a rank joins, as micro-batches that no step has used.

One process would have them in its next step, which the other ranks now take without this one. A
rank in `join` can start nothing, so it starts everything beforehand: an entry that raises a flag in
the others' next vote, a description of its offer, and a sum for each dense gradient. The others
complete those operations, and one of them adds the results to its own gradients. If all join
without another vote, the operations end by themselves and the rank keeps what it has.

Its shards of the state of sharded optimizers are passed on in the same way.
"""

import pickle
import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from roundel._core.objects import allgather_object
from roundel._core.runtime import rank
from roundel._native import Handle, call
from roundel.options import Sum
from roundel.process_sets import ProcessSet
from roundel.torch import forms
from roundel.torch.complex_pairs import as_pairs, from_pairs
from roundel.torch.compression import UNCOMPRESSED
from roundel.torch.voting import start_handing_over

#: An optimizer's serial number, and how often its gradients were cleared since its last step. What
#: is offered under another key than the receiver's is what the script has thrown away since.
Key = tuple[int, int]


class Accumulator(Protocol):
    parameters: list[Tensor]

    def handover_key(self) -> Key: ...

    def own_part(self) -> dict[int, Tensor]:
        """What this rank would add to a reduction, by position. Empty if no pass has left it."""

    def add_to_own_part(self, position: int, gradient: Tensor) -> None: ...

    def end_offer(self, was_taken: bool) -> None: ...


class Owner(Protocol):
    """A sharded optimizer."""

    state: object

    def _roundel_offer(self) -> Handle | None:
        """Starts to send this rank's shard, unless the state is whole."""

    def _roundel_take_over(self, member: int, heir: int, has_offered: bool) -> None: ...

    def _roundel_has_lost_owners(self) -> bool: ...

    def _roundel_rejoin(self, root: int | None) -> None:
        """After a `join`. `root` is a rank that has taken over shards, if any has."""

    def _roundel_broadcast_state(self, parameters: list[Tensor], root: int) -> None: ...


#: By the ranks of their process set, and then by their serial number. None is ever removed.
_owners: dict[tuple[int, ...], list[weakref.ref[Owner]]] = {}


def register_owner(owner: Owner, process_set: ProcessSet) -> int:
    registered = _owners.setdefault(tuple(process_set.ranks), [])
    registered.append(weakref.ref(owner))
    return len(registered) - 1


def _owners_in(ranks: Iterable[int]) -> dict[int, Owner]:
    references = enumerate(_owners.get(tuple(ranks), ()))
    return {serial: owner for serial, each in references if (owner := each()) is not None}


def owner_of(state: object) -> Owner | None:
    """An optimizer shares its `state` with the one that wraps it."""
    owners = chain.from_iterable(_owners_in(ranks).values() for ranks in _owners)
    return next((owner for owner in owners if owner.state is state), None)


class _Notice(NamedTuple):
    rank: int
    #: By position, a sparse gradient itself, or None for a dense one.
    offers: dict[Key, dict[int, Tensor | None]]
    #: Its sharded optimizers, and whether it sends their shards.
    owners: dict[int, bool]
    #: Of a rank that has not joined.
    accepts: list[Key] | None = None
    has_gradients: bool = False


def _gather_notices(notice: _Notice, process_set: ProcessSet) -> Callable[[], list[_Notice]]:
    payload = torch.frombuffer(bytearray(pickle.dumps(notice)), dtype=torch.uint8)
    parts = [torch.tensor([len(payload)], device="cpu"), payload]
    form = forms.GROUPED_ALLGATHER_FROM_ACTIVE_ASYNC
    handle = call(process_set.group, form, parts, "roundel.handover")

    def wait() -> list[_Notice]:
        sizes, payloads = handle.wait()
        return [pickle.loads(each.numpy().data) for each in payloads.split(sizes.tolist())]

    return wait


def _start_sum(gradient: Tensor, key: Key, position: int, process_set: ProcessSet) -> Handle:
    name = f"roundel.handover.{key[0]}.{key[1]}.{position}"
    (values,) = as_pairs([gradient])
    handle: Handle = call(
        process_set.group, forms.ALLREDUCE_ASYNC, values, name, Sum, 1.0, 1.0, UNCOMPRESSED
    )
    return handle


def _receiver(notices: list[_Notice]) -> _Notice | None:
    """One with gradients of its own is sure to do to them what the script does before a step."""
    active = (each for each in notices if each.accepts is not None)
    return max(active, key=lambda each: each.has_gradients, default=None)


def offer(accumulators: list[Accumulator], process_set: ProcessSet) -> Callable[[], None]:
    """Runs before a `join`, and returns what to run after it."""
    parts = {each.handover_key(): (each, own) for each in accumulators if (own := each.own_part())}
    shards = {
        serial: each._roundel_offer() for serial, each in _owners_in(process_set.ranks).items()
    }
    if not parts and not shards:
        return lambda: None
    handles = [start_handing_over(process_set), *filter(None, shards.values())]
    offers: dict[Key, dict[int, Tensor | None]] = {key: {} for key in parts}
    for key, (_, gradients) in parts.items():
        for position, gradient in gradients.items():
            offers[key][position] = gradient.detach().cpu() if gradient.is_sparse else None
            if not gradient.is_sparse:
                handles.append(_start_sum(gradient, key, position, process_set))
    wait_for_notices = _gather_notices(
        _Notice(rank(), offers, {serial: bool(each) for serial, each in shards.items()}),
        process_set,
    )

    def finish() -> None:
        for handle in handles:
            handle.wait()
        receiver = _receiver(wait_for_notices())
        taken = [] if receiver is None else receiver.accepts or []
        for key, (accumulator, _) in parts.items():
            accumulator.end_offer(key in taken)

    return finish


def _take_over_shards(
    owners: dict[int, Owner], notices: list[_Notice], process_set: ProcessSet
) -> None:
    by_member = {process_set.ranks.index(each.rank): each for each in notices}
    active = [member for member, notice in by_member.items() if notice.accepts is not None]
    # Each goes to the nearest below it that is active, or else above it. The nearest go first, so
    # that an heir's parts stay consecutive.
    heirs = {
        member: max((each for each in active if each < member), default=min(active))
        for member in by_member.keys() - active
    }
    # One that has been dropped is collected sooner on some ranks than on others.
    for serial in sorted(set(owners).intersection(*(each.owners for each in notices))):
        for member in sorted(heirs, key=lambda each: (abs(each - heirs[each]), each)):
            has_offered = by_member[member].owners[serial]
            owners[serial]._roundel_take_over(member, heirs[member], has_offered)


def return_shards(process_set: ProcessSet, last_joined: int) -> None:
    """Every member calls it after a `join`."""
    if tuple(process_set.ranks) not in _owners:
        return
    owners = _owners_in(process_set.ranks)
    own = {serial: each._roundel_has_lost_owners() for serial, each in owners.items()}
    members = allgather_object(own, "roundel.handover.owners", process_set)
    for serial in sorted(set(owners).intersection(*members)):
        has_lost = members[process_set.ranks.index(last_joined)][serial]
        owners[serial]._roundel_rejoin(last_joined if has_lost else None)


def receive(accumulators: list[Accumulator], has_gradients: bool, process_set: ProcessSet) -> None:
    """Every rank that has not joined calls it after a vote with the flag."""
    by_key = {each.handover_key(): each for each in accumulators}
    by_serial = {serial: each for (serial, _), each in by_key.items()}
    owners = _owners_in(process_set.ranks)
    own = _Notice(rank(), {}, dict.fromkeys(owners, False), list(by_key), has_gradients)
    notices = _gather_notices(own, process_set)()
    _take_over_shards(owners, notices, process_set)
    receiver = _receiver(notices)
    assert receiver is not None
    sums: dict[tuple[Key, int], Handle] = {}
    for key, gradients in chain.from_iterable(each.offers.items() for each in notices):
        for position, sparse in gradients.items() if key in (receiver.accepts or ()) else ():
            parameter = by_serial[key[0]].parameters[position]
            if sparse is None and (key, position) not in sums:
                zeros = torch.zeros_like(parameter)
                sums[key, position] = _start_sum(zeros, key, position, process_set)
            elif sparse is not None and receiver.rank == rank():
                by_key[key].add_to_own_part(position, sparse.to(parameter.device))
    for (key, position), handle in sums.items():
        total = handle.wait()
        if receiver.rank == rank():
            parameter = by_key[key].parameters[position]
            by_key[key].add_to_own_part(position, from_pairs(total, parameter))

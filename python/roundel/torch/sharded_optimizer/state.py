"""Moves an optimizer's state between its two forms.

*Whole*, it is the plain optimizer's. It is so until the first step, and after a load, because one
rank may load it for all. *Sharded*, each entry that had its parameter's shape has one axis, with
this rank's elements. Entries such as `step` are on all ranks in either form.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from roundel._core.objects import broadcast_object
from roundel._native import Handle, call
from roundel.errors import UsageError
from roundel.process_sets import ProcessSet
from roundel.torch import forms
from roundel.torch.interception import unobserved
from roundel.torch.sharded_optimizer.partition import Cut, Partition
from roundel.torch.sharded_optimizer.parts import ONLY_PARTS, as_part

State = dict[str, Any]
#: An optimizer's `state`.
States = dict[Tensor, State]

_NAME = "roundel.sharded.state"
_SAMPLED_VALUES = 64


class ShardedState:
    """Every call takes the optimizer's parameters in an order that all ranks share."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.scalar_keys = {"step"}
        #: None while the state is whole.
        self.partition: Partition | None = None

    def _new_partition(self) -> Partition:
        group = self.process_set.group
        return Partition(len(group.ranks), group.rank)

    def _spread_keys(self, state: State) -> list[str]:
        return sorted(
            key
            for key, value in state.items()
            if isinstance(value, Tensor) and key not in self.scalar_keys
        )

    def _entries(self, states: States, parameters: list[Tensor]) -> Iterator[tuple[Tensor, str]]:
        for parameter in parameters:
            for key in self._spread_keys(states.get(parameter, {})):
                yield parameter, key

    def _own_part(self, values: Tensor, parameter: Tensor, cut: Cut, key: str) -> Tensor:
        if values.shape != parameter.shape:
            raise UsageError(
                f"the optimizer's state {key!r} has the shape {list(values.shape)}, but its "
                f"parameter {list(parameter.shape)}"
            )
        return as_part(cut.flatten(values)[cut.own].to(parameter.device, copy=True))

    def require_parts(self, states: States, parameters: list[Tensor]) -> None:
        """Names an entry that the script has set as if the state were whole."""
        assert self.partition is not None
        for parameter, key in self._entries(states, parameters):
            own, shape = self.partition.cut_of(parameter).own, states[parameter][key].shape
            if shape != (own.stop - own.start,):
                raise UsageError(f"the state {key!r} has the shape {list(shape)}, but {ONLY_PARTS}")

    def summarize(self, states: States, parameters: list[Tensor]) -> bytes:
        """Of a whole state, enough to tell that another rank has loaded a different one."""
        digest = hashlib.blake2b(digest_size=8)
        for position, parameter in enumerate(parameters):
            for key, value in sorted(states.get(parameter, {}).items()):
                if isinstance(value, Tensor):
                    step = max(1, value.numel() // _SAMPLED_VALUES)
                    value = value.flatten()[::step].tolist()
                digest.update(repr((position, key, value)).encode())
        return digest.digest()

    def shard(self, states: States, parameters: list[Tensor], owners: list[int]) -> Partition:
        """Drops what is not this rank's of a whole state. It does not communicate."""
        partition = self._new_partition()
        partition.owners = list(owners)
        for parameter, key in self._entries(states, parameters):
            cut = partition.cut_of(parameter)
            states[parameter][key] = self._own_part(states[parameter][key], parameter, cut, key)
        self.partition = partition
        return partition

    def _gather(self, parts: list[Tensor], parameter: Tensor, cut: Cut) -> list[Tensor]:
        form = forms.GROUPED_ALLGATHER_FROM_ACTIVE
        with unobserved():
            gathered = call(self.process_set.group, form, parts, _NAME)
        return [cut.unflatten(each, parameter.shape) for each in gathered]

    def gather(self, states: States, parameters: list[Tensor], order: list[Tensor]) -> States:
        """The whole state, in host memory, listed in this rank's `order`. Every owner calls it."""
        assert self.partition is not None
        self.require_parts(states, parameters)
        whole: States = {}
        for parameter in filter(states.get, parameters):
            state = states[parameter]
            whole[parameter] = {
                key: value.clone()
                if key in self.scalar_keys and isinstance(value, Tensor)
                else value
                for key, value in state.items()
            }
            if keys := self._spread_keys(state):
                cut = self.partition.cut_of(parameter)
                gathered = self._gather([state[key] for key in keys], parameter, cut)
                whole[parameter].update(zip(keys, map(Tensor.cpu, gathered), strict=True))
        return {each: whole[each] for each in order if each in whole}

    # A rank in `join` can take no step, so the others take over its parts.

    def _start_handover(self, parts: list[Tensor], serial: int, member: int) -> Handle:
        form, name = forms.GROUPED_ALLGATHER_FROM_ACTIVE_ASYNC, f"{_NAME}.{serial}.{member}"
        with unobserved():
            handle: Handle = call(self.process_set.group, form, parts, name)
        return handle

    def offer(self, states: States, parameters: list[Tensor], serial: int) -> Handle:
        """If no rank comes to `take_over`, this ends by itself once all have joined."""
        assert self.partition is not None
        parts = [states[each][key] for each, key in self._entries(states, parameters)]
        return self._start_handover(parts, serial, self.partition.member)

    def take_over(
        self, states: States, parameters: list[Tensor], serial: int, member: int, heir: int
    ) -> None:
        """Every rank that has not joined calls it, for each `member` that has, in one order."""
        partition = self.partition
        assert partition is not None
        entries = list(self._entries(states, parameters))
        with unobserved():
            nothing = [states[each][key][:0] for each, key in entries]
            received = self._start_handover(nothing, serial, member).wait()
            if heir == partition.member:
                for (parameter, key), theirs in zip(entries, received, strict=True):
                    pair = [states[parameter][key], theirs][:: 1 if member > heir else -1]
                    states[parameter][key] = as_part(torch.cat(pair))
        partition.remove(member, heir)

    def spread_again(self, states: States, parameters: list[Tensor], root: int) -> None:
        """After a `join`, from the owners that `root` knows to all members, which all call it."""
        outline = None
        if self.process_set.group.ranks[self.process_set.group.rank] == root:
            assert self.partition is not None
            outline = (
                self.partition.owners,
                [self._outline(states.get(each)) for each in parameters],
            )
        owners, outlines = broadcast_object(outline, root, _NAME, self.process_set)
        partition = self._new_partition()
        for parameter, (scalars, types) in zip(parameters, outlines, strict=True):
            old = states.pop(parameter, {})
            if scalars or types:
                states[parameter] = {
                    key: value if on_host else value.to(parameter.device)
                    for key, (value, on_host) in scalars.items()
                }
            if not types:
                continue
            parts = [
                old[key] if partition.member in owners else parameter.new_empty(0, dtype=dtype)
                for key, dtype in types.items()
            ]
            cut = partition.cut_of(parameter)
            for key, values in zip(types, self._gather(parts, parameter, cut), strict=True):
                states[parameter][key] = self._own_part(values, parameter, cut, key)
        self.partition = partition

    def _outline(self, state: State | None) -> tuple[State, dict[str, torch.dtype]]:
        types = {key: state[key].dtype for key in self._spread_keys(state)} if state else {}
        scalars = {
            key: (value.cpu(), value.is_cpu) if isinstance(value, Tensor) else (value, True)
            for key, value in (state or {}).items()
            if key not in types
        }
        return scalars, types

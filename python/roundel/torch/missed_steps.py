"""Gives the ranks that have waited in `join` the steps that they have missed."""

import gc
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from torch.optim import lr_scheduler

from roundel._core.objects import allgather_object, broadcast_object
from roundel._core.runtime import rank
from roundel._native import checks_replicas
from roundel.process_sets import ProcessSet
from roundel.torch import _compat

_NAME = "roundel.level"


class Progress(NamedTuple):
    #: The steps and reductions since the last `join`.
    updates: int
    #: The backward passes that count towards the next step.
    passes: int = 0


class Replica(Protocol):
    """A distributed optimizer."""

    def _roundel_progress(self) -> Progress: ...

    def _roundel_copy_from(self, root: int) -> None: ...

    def _roundel_count_from(self, passes: int | None) -> None:
        """Counts updates anew, and passes from this number, if there is one."""


_serials: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)
_replicas: defaultdict[tuple[int, ...], weakref.WeakValueDictionary[int, Replica]] = defaultdict(
    weakref.WeakValueDictionary
)


def register(replica: Replica, process_set: ProcessSet) -> None:
    ranks = tuple(process_set.ranks)
    _replicas[ranks][next(_serials[ranks])] = replica


def catch_up(process_set: ProcessSet, last_joined: int) -> None:
    """Every member calls it after a `join`. The last to have joined has missed nothing.

    With the check of replicas switched off, they are meant to differ.
    """
    if len(process_set.ranks) == 1 or not checks_replicas():
        return
    replicas = dict(_replicas[tuple(process_set.ranks)])
    own = {serial: replica._roundel_progress() for serial, replica in replicas.items()}
    members = allgather_object(own, _NAME, process_set)
    for serial, replica in sorted(replicas.items()):
        # One that has been dropped is collected sooner on some ranks than on others.
        if not all(serial in member for member in members):
            continue
        updates, passes = zip(*(member[serial] for member in members), strict=True)
        if min(updates) < max(updates):
            replica._roundel_copy_from(last_joined)
        # A rank that has missed steps may have counted passes that those have made obsolete.
        furthest = max(member[serial] for member in members)
        replica._roundel_count_from(furthest.passes if min(passes) < max(passes) else None)


def copy_schedulers_and_scalers(
    param_groups: object, scaler_class: type | None, root: int, process_set: ProcessSet
) -> None:
    """Does the same for the schedulers of these groups, and for loss scalers, which count steps.

    Nothing leads from an optimizer to either, so they are looked for among all objects.
    """
    kinds = lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau
    everything = gc.get_objects()
    schedulers = [
        each
        for each in _instances(everything, kinds)
        if getattr(getattr(each, "optimizer", None), "param_groups", None) is param_groups
    ]
    if _instances(schedulers, (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler)):
        _compat.NESTED_SCHEDULERS.require()
    parts = {id(part) for each in schedulers for part in getattr(each, "_schedulers", ())}
    counters = [each for each in schedulers if id(each) not in parts]
    if scaler_class is not None:
        counters += [each for each in _instances(everything, (scaler_class,)) if each.is_enabled()]

    by_class = defaultdict(list)
    for each in sorted(counters, key=_settings):
        by_class[type(each).__qualname__].append(each)
    states = None
    if rank() == root:
        states = {name: [each.state_dict() for each in alike] for name, alike in by_class.items()}
    states = broadcast_object(states, root, _NAME, process_set)
    if rank() != root:
        for name, alike in by_class.items():
            for each, state in zip(alike, states.get(name, ()), strict=False):
                each.load_state_dict(state)


def _instances(objects: list[Any], bases: tuple[type, ...]) -> list[Any]:
    """By their types, since `isinstance` runs code of proxies and lazy modules."""
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, bases)}
    return [each for each in objects if type(each) in kinds]


def _settings(counter: object) -> str:
    """Tells several of one class apart, alike on all ranks."""
    return repr(
        sorted(
            (name, value)
            for name, value in vars(counter).items()
            if isinstance(value, int | float) and name[0] != "_" and name != "last_epoch"
        )
    )

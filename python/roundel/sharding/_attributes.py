"""Looks into a dataset object, and into those that it wraps."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from roundel.sharding._fingerprints import is_sequence

#: A longer list, tuple or dict holds samples, and not the parts of a dataset.
_MOST_PARTS = 64
_DEEPEST = 6


class Attribute(NamedTuple):
    #: Such as `dataset.indices`.
    path: str
    value: Any
    #: The dataset that has it.
    owner: Any
    assign: Callable[[Any], None]


def _is_dataset(value: Any) -> bool:
    is_collection = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    has_state = is_collection and isinstance(getattr(value, "__dict__", None), dict)
    return has_state and not is_sequence(value)


def _parts_of(whole: Attribute) -> Iterator[Attribute]:
    held = [whole.value]

    def assigner(key: Any) -> Callable[[Any], None]:
        def assign(value: Any) -> None:
            parts = copy.copy(held[0]) if isinstance(held[0], dict) else list(held[0])
            parts[key] = value
            held[0] = tuple(parts) if isinstance(held[0], tuple) else parts
            whole.assign(held[0])

        return assign

    for key in whole.value if isinstance(whole.value, dict) else range(len(whole.value)):
        yield Attribute(f"{whole.path}[{key!r}]", whole.value[key], whole.owner, assigner(key))


def attributes_of(dataset: Any) -> list[Attribute]:
    found: list[Attribute] = []
    seen: set[int] = set()

    def enter(owner: Any, prefix: str, depth: int) -> None:
        seen.add(id(owner))
        state = getattr(owner, "__dict__", {})
        for name, value in list(state.items()):
            assign = lambda new, name=name: state.__setitem__(name, new)  # noqa: E731
            visit(Attribute(f"{prefix}{name}", value, owner, assign), depth)

    def visit(attribute: Attribute, depth: int) -> None:
        found.append(attribute)
        value = attribute.value
        if depth == _DEEPEST or id(value) in seen:
            return
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_PARTS:
            for part in _parts_of(attribute):
                if type(value) is not list or _is_dataset(part.value):
                    visit(part, depth + 1)
        elif _is_dataset(value):
            enter(value, f"{attribute.path}.", depth + 1)

    enter(dataset, "", 0)
    return found


class Snapshot:
    """What a dataset's attributes refer to. Going back to it forgets, above all, a file that was
    opened on first use, which data-loader workers must not inherit."""

    def __init__(self, dataset: Any) -> None:
        owners = {id(each.owner): each.owner for each in attributes_of(dataset)}
        owners[id(dataset)] = dataset
        states = [vars(each) for each in owners.values() if hasattr(each, "__dict__")]
        self._states = [(state, dict(state)) for state in states]

    def restore(self) -> None:
        for state, saved in self._states:
            state.clear()
            state.update(saved)

    def is_current(self) -> bool:
        return all(
            state.keys() == saved.keys() and all(state[name] is saved[name] for name in saved)
            for state, saved in self._states
        )

    def restore_unless_changed_since(self, later: "Snapshot") -> None:
        """Undoes what happened up to `later`, and keeps what was assigned afterwards."""
        absent = object()
        by_state = {id(state): saved for state, saved in later._states}
        for state, saved in self._states:
            for name, value in by_state.get(id(state), {}).items():
                if state.get(name, absent) is value:
                    if name in saved:
                        state[name] = saved[name]
                    else:
                        del state[name]

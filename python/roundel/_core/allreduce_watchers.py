"""Lets an optimizer that sums gradients learn that the script has called `allreduce` itself."""

import weakref
from collections.abc import Iterable
from typing import Any, Protocol


class Watcher(Protocol):
    def note(self, tensors: list[Any]) -> None: ...


#: A plain list, so that a front end pays one test of it when nobody watches.
watchers: list["weakref.ref[Watcher]"] = []


def watch(watcher: Watcher) -> None:
    """Lasts as long as the watcher does."""
    watchers.append(weakref.ref(watcher, watchers.remove))


def tell(tensors: Iterable[Any]) -> None:
    listed = list(tensors)
    for reference in watchers[:]:
        if watcher := reference():
            watcher.note(listed)

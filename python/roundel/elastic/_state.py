"""What a training script keeps across failures.

Keywords become attributes of a state, so the names of its own start with `_roundel`.
"""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from roundel._core.objects import broadcast_object
from roundel._core.runtime import rank
from roundel.elastic import _randomness
from roundel.elastic._snapshot import Snapshot, broadcast_snapshot, freeze, thaw
from roundel.errors import UsageError

#: The parts of a state, by names that belong to the stored format.
Sections = dict[str, Snapshot]
_SUBCLASS = "subclass"


def require_same(what: str, stored: Sequence[object], own: Sequence[object]) -> None:
    """Raises UsageError with the first difference between two descriptions."""
    for theirs, ours in itertools.zip_longest(stored, own, fillvalue="nothing"):
        if theirs != ours:
            raise UsageError(f"among {what} it has {theirs} where this script has {ours}")


class Commits(Protocol):
    """What `run` gives a state, to store its commits and watch the hosts."""

    #: How many calls of `run` are under way.
    depth: int

    def commit(self) -> None: ...
    def check_hosts(self) -> None: ...


class State:
    """The base of all states. A subclass implements `save`, `restore` and `sync`.

    A restart brings back the attributes that its `save` assigns, and its dicts and lists whose
    names start with an underscore, and then calls `restore`.
    """

    #: From the first `run` on, if the job stores its commits.
    _roundel_commits: Commits | None = None

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._roundel_callbacks: list[Callable[[], object]] = []
        self._roundel_assigned: set[str] = set()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run after `reset`, whenever training goes on from a restored state."""
        self._roundel_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._roundel_callbacks:
            callback()

    def commit(self) -> None:
        """Copies the state, has the copy stored in the background, and checks for new hosts.

        Every rank calls it.
        """
        if self._roundel_commits and self._roundel_commits.depth:
            self._roundel_check_complete()
        self._roundel_save()
        if self._roundel_commits:
            self._roundel_commits.commit()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """If the hosts are to change, commits and raises HostsUpdatedInterrupt on every rank."""
        if self._roundel_commits:
            self._roundel_commits.check_hosts()

    def save(self) -> None:
        """Copies the state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """For a subclass to adapt to a new number of ranks."""

    @property
    def _roundel_is_subclassed(self) -> bool:
        return not type(self).save.__module__.startswith("roundel.")

    def _roundel_has_summed_gradients(self) -> bool:
        """Whether an optimizer has some of the backward passes of its next update."""
        return False

    def _roundel_check_complete(self) -> None:
        """Raises UsageError if a restart from a commit that is made now would lose something."""
        if self._roundel_has_summed_gradients():
            raise UsageError(
                "commit() was called between the backward passes of one update, whose gradients a "
                "restart would lose; commit right after the optimizer has applied them"
            )

    def _roundel_save(self) -> None:
        before = dict(vars(self))
        self.save()
        if self._roundel_is_subclassed:
            self._roundel_assigned.update(
                name
                for name, value in vars(self).items()
                if before.get(name, before) is not value
                or (name.startswith("_") and isinstance(value, dict | list))
            )

    def _roundel_sections(self) -> Sections:
        """What the last `save` has kept."""
        if not self._roundel_is_subclassed:
            return {}
        names = [name for name in self._roundel_assigned if not name.startswith("_roundel")]
        return {_SUBCLASS: freeze({name: getattr(self, name) for name in names})}

    def _roundel_adopt(self, sections: Sections) -> None:
        """Makes `restore` go to what another process has kept. Raises UsageError if it is unfit."""
        if _SUBCLASS in sections:
            kept = thaw(sections[_SUBCLASS])
            vars(self).update(kept)
            self._roundel_assigned.update(kept)

    def _roundel_randomness(self) -> Mapping[str, _randomness.Source]:
        return _randomness.SOURCES

    def _roundel_resume(self) -> None:
        """Called when all that a restart brings back is in place."""

    def _roundel_warn_if_empty(self, sections: Sections) -> None:
        if list(sections) == [_SUBCLASS] and not self._roundel_assigned:
            warnings.warn(
                f"{type(self).__name__}.save assigns no attribute, so a restart restores nothing",
                stacklevel=2,
            )


class ObjectState(State):
    """Each keyword becomes an attribute, whose value must be picklable."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        if taken := [name for name in kwargs if hasattr(State, name)]:
            raise UsageError(f"a state has a method named {taken[0]}; choose another keyword")
        self._roundel_names = sorted(kwargs)
        #: Kept with the attributes, for callbacks.
        self._roundel_notes: dict[str, Any] = {}
        for name, value in kwargs.items():
            setattr(self, name, value)
        ObjectState.save(self)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        values = {name: getattr(self, name) for name in self._roundel_names}
        try:
            self._roundel_attributes = freeze((values, self._roundel_notes))
        except Exception as error:
            culprits = [name for name, value in values.items() if not _is_picklable(value)]
            raise UsageError(
                f"the state's {', '.join(culprits)} cannot be pickled: {error}"
            ) from error

    def restore(self) -> None:
        values, self._roundel_notes = thaw(self._roundel_attributes)
        for name, value in values.items():
            setattr(self, name, value)

    def sync(self) -> None:
        ObjectState.save(self)
        self._roundel_attributes = self._bcast_object(self._roundel_attributes)
        if self._rank() != 0:
            ObjectState.restore(self)

    def _roundel_sections(self) -> Sections:
        return {**super()._roundel_sections(), "attributes": self._roundel_attributes}

    def _roundel_adopt(self, sections: Sections) -> None:
        require_same("its attributes", list(thaw(sections["attributes"])[0]), self._roundel_names)
        self._roundel_attributes = sections["attributes"]
        super()._roundel_adopt(sections)


def _is_picklable(value: object) -> bool:
    try:
        freeze(value)
    except Exception:
        return False
    return True


class VariablesState(ObjectState):
    """Attributes, and a framework's variables. These pair up by their order, since a framework
    numbers the names that it makes."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._roundel_values = freeze(self._roundel_read())

    def _roundel_read(self) -> list[Any]:
        """The variables' values as arrays, which may share their memory."""
        raise NotImplementedError

    def _roundel_write(self, values: list[Any]) -> None:
        raise NotImplementedError

    def save(self) -> None:
        super().save()
        self._roundel_values = freeze(self._roundel_read())

    def restore(self) -> None:
        self._roundel_write(self._roundel_fitting(self._roundel_values))
        super().restore()

    def sync(self) -> None:
        self._roundel_values = broadcast_snapshot(freeze(self._roundel_read()))
        if rank() != 0:
            self._roundel_write(self._roundel_fitting(self._roundel_values))
        super().sync()

    def _roundel_fitting(self, snapshot: Snapshot) -> list[Any]:
        def described(arrays: list[Any]) -> list[str]:
            return [f"{a.dtype}{list(a.shape)} as number {i}" for i, a in enumerate(arrays)]

        values: list[Any] = thaw(snapshot)
        require_same("its variables", described(values), described(self._roundel_read()))
        return values

    def _roundel_sections(self) -> Sections:
        return {**super()._roundel_sections(), "variables": self._roundel_values}

    def _roundel_adopt(self, sections: Sections) -> None:
        self._roundel_fitting(sections["variables"])
        super()._roundel_adopt(sections)
        self._roundel_values = sections["variables"]

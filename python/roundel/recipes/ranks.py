"""Lets the ranks of a command speak with one voice, and fail together."""

import socket
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import roundel
from roundel.errors import UsageError

T = TypeVar("T")

_NAMED_AT_MOST = 10


class RecipeError(RuntimeError):
    """A failure that is not the fault of the arguments or the data."""


class SharedError(Exception):
    """An error that every rank raises at the same point, so that one of them can report it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.message = message
        self.status = status


#: Errors whose message is all that a user needs. Any other is a fault, and keeps its traceback.
EXPECTED = (UsageError, RecipeError, OSError)


def status_of(error: Exception) -> int:
    return 2 if isinstance(error, UsageError) else 1


def is_root() -> bool:
    return not roundel.is_initialized() or roundel.rank() == 0


def say(line: str) -> None:
    if is_root():
        encoding = sys.stdout.encoding or "utf-8"  # A name may have letters that it lacks.
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(line: str) -> None:
    if is_root():
        print(f"roundel: {line}", file=sys.stderr, flush=True)


def some_of(names: Sequence[object]) -> str:
    """The first few of the names, with control characters escaped."""
    rest = len(names) - _NAMED_AT_MOST
    listed = ", ".join(map(repr, names[:_NAMED_AT_MOST]))
    return f"{listed} and {rest} more" if rest > 0 else listed


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _attempt(action: Callable[[], T], takes_part: bool) -> T | None:
    result, problem = None, None
    try:
        result = action() if takes_part else None
    except EXPECTED as error:
        where = "" if roundel.rank() == 0 else f"on {socket.gethostname()}: "
        problem = SharedError(f"{where}{error}", status_of(error))
    for each in roundel.allgather_object(problem):
        if each is not None:
            raise each
    return result


def on_all(action: Callable[[], T]) -> T:
    """Runs an action without collectives on every rank. If it fails on one, it does on all."""
    return cast(T, _attempt(action, True))


def on_root(action: Callable[[], T]) -> T:
    """Runs the action on rank 0, and gives its result, or its error, to all."""
    result = _attempt(action, roundel.rank() == 0)
    return cast(T, result if roundel.size() == 1 else roundel.broadcast_object(result))


def _on_leaders(action: Callable[[], T], root_first: bool) -> T | None:
    leads = roundel.local_rank() == 0
    if not root_first:
        return _attempt(action, leads)
    early, late = _attempt(action, is_root()), _attempt(action, leads and not is_root())
    return early if is_root() else late


def once_per_host(action: Callable[[], T], root_first: bool = False) -> T:
    """Runs the action on one rank of each host, and gives its result to that host's others.

    An action that fills a cache needs `root_first`, since hosts may share a home folder.
    """
    leads, host = roundel.local_rank() == 0, socket.gethostname()
    everyone = roundel.allgather_object((leads, host, _on_leaders(action, root_first)))
    # Hosts may share a name, so the nearest leader before this rank is asked first.
    nearest = everyone[roundel.rank() :: -1] + everyone
    return cast(T, next(result for led, name, result in nearest if led and name == host))


def leader_first(action: Callable[[], T]) -> T:
    """Runs an action that fills a cache: on rank 0, on one rank of each other host, on the rest."""
    leads = roundel.local_rank() == 0
    early, late = _on_leaders(action, root_first=True), _attempt(action, not leads)
    return cast(T, early if leads else late)


def spans_hosts() -> bool:
    return roundel.local_size() < roundel.size()


def require_same(value: object, what: str) -> None:
    everyone = roundel.allgather_object((socket.gethostname(), value))
    for rank, (host, theirs) in enumerate(everyone):
        if theirs != everyone[0][1]:
            hosts = f", on {everyone[0][0]} and {host}," if host != everyone[0][0] else ""
            raise SharedError(f"ranks 0 and {rank}{hosts} have different {what}", 2)

"""Steps that all ranks take together, so that a failure on one ends all with the same message."""

from collections.abc import Callable
from typing import TypeVar

import roundel
from roundel.errors import UsageError

Result = TypeVar("Result")


class SharedError(Exception):
    """Every rank has this error, so one reports it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def together(step: Callable[[], Result]) -> Result:
    """Returns this rank's result, or raises SharedError on all if `step` fails on any."""
    failure = None
    try:
        result = step()
    except (UsageError, OSError) as error:
        failure = describe(error), 2 if isinstance(error, UsageError) else 1
    failures = roundel.allgather_object(failure)
    for rank, each in enumerate(failures):
        if each is not None:
            where = "" if rank == 0 else f"on rank {rank}: "
            raise SharedError(where + each[0], each[1])
    return result


def require_same(value: object, what: str) -> None:
    everyone = roundel.allgather_object(value)
    for rank, theirs in enumerate(everyone):
        if theirs != everyone[0]:
            raise SharedError(f"ranks 0 and {rank} have different {what}", 2)

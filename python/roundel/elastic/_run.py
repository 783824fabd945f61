"""The decorator of an elastic training function."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import numpy as np

from roundel._core.collectives import allreduce_async
from roundel.elastic._session import StoredCommits, current_session
from roundel.elastic._state import State
from roundel.errors import CollectiveError, HostsUpdatedInterrupt, UsageError

AnyState = TypeVar("AnyState", bound=State)
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_RETRIES = 5
_SECONDS_TO_MEET = 1.0


def run(
    func: Callable[Concatenate[AnyState, Parameters], Result],
) -> Callable[Concatenate[AnyState, Parameters], Result]:
    """Makes `func(state, ...)` start from the job's last commit, with equal state on all ranks.

    When a rank is lost or the hosts change, the launcher starts the whole script again.
    """

    @functools.wraps(func)
    def wrapper(state: AnyState, *args: Any, **kwargs: Any) -> Result:
        if not isinstance(state, State):
            raise UsageError(
                f"the first argument must be an elastic state, not a {type(state).__name__}"
            )
        with _storing(state):
            return _repeat(state, lambda: func(state, *args, **kwargs))

    return cast("Callable[Concatenate[AnyState, Parameters], Result]", wrapper)


@contextlib.contextmanager
def _storing(state: State) -> Iterator[None]:
    session = current_session()
    if session is None:
        yield
        return
    commits = state._roundel_commits
    with session.flushing():
        if commits is None:
            commits = state._roundel_commits = StoredCommits(session, state)
            if commits.restore():
                state.on_reset()
                state._roundel_resume()
        commits.depth += 1
        try:
            yield
        finally:
            commits.depth -= 1


def _repeat(state: State, call: Callable[[], Result]) -> Result:
    """A script may raise Horovod's two exceptions itself, which needs no new processes."""
    skip_sync = False
    retries = itertools.count(1)
    while True:
        try:
            if not skip_sync:
                state.sync()
            return call()
        except HostsUpdatedInterrupt as interrupt:
            commits = state._roundel_commits
            if isinstance(commits, StoredCommits) and commits.session.is_handing_over:
                commits.hand_over()
            skip_sync = interrupt.skip_sync
        except CollectiveError as error:
            # The subclasses say that a rank is lost, or that the script is wrong.
            if (
                type(error) is not CollectiveError
                or next(retries) > _MOST_RETRIES
                or not _all_meet()
            ):
                raise
            state.restore()
            skip_sync = False
        state.on_reset()


def _all_meet() -> bool:
    deadline = time.monotonic() + _SECONDS_TO_MEET
    with contextlib.suppress(CollectiveError):
        arrival = allreduce_async(np.zeros(1), name="roundel.elastic.retry")
        while not arrival.done() and time.monotonic() < deadline:
            time.sleep(0.005)
        if arrival.done():
            arrival.wait()
            return True
    return False

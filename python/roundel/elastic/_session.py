"""The ranks' side of a job that stores its commits. The files are the native store's business.

The parts of a commit are: a header in JSON; each rank's random state, pickled; and the snapshots
of the state's sections, in the header's order. Replicas are equal, so a rank that stores a commit
uses its own copy, and only random states travel.
"""

import contextlib
import functools
import itertools
import json
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

import numpy as np

from roundel._core.collectives import allreduce, alltoall, barrier
from roundel._core.objects import allgather_object
from roundel._core.runtime import local_rank, rank, size
from roundel._native import StateStore
from roundel.elastic._snapshot import broadcast_parts, cut
from roundel.elastic._state import State, require_same
from roundel.errors import CollectiveError, HostsUpdatedInterrupt, UsageError
from roundel.options import Sum

_COPIES = 2
_SECONDS_TO_LEAVE = 10


def _say(line: str) -> None:
    if rank() == 0:
        print(f"roundel: {line}", file=sys.stderr, flush=True)


def _refuse(problem: str) -> NoReturn:
    StateStore.tell_refused()
    raise UsageError(problem)


class Session:
    """Every rank makes one, and calls its methods together with the others."""

    def __init__(self) -> None:
        self.store: StateStore | None = None
        problem = ""
        try:
            self.store = StateStore(leads=rank() == 0) if local_rank() == 0 else None
        except UsageError as error:
            problem = str(error)
        own = problem, self.store.folder if self.store else ""
        problems, self.folders = zip(*allgather_object(own, "roundel.elastic.stores"), strict=True)
        if any(problems):
            _refuse(next(filter(None, problems)))
        self.writers = [each for each in range(size()) if self.folders[each]][:_COPIES]
        #: The store, if this rank is one of those.
        self.writer = self.store if rank() in self.writers else None
        self.state_numbers = itertools.count()
        self.is_handing_over = False
        if not self.writers:
            _say("commits are not stored: the launcher reaches no host by ssh; use --state-dir")

    def flush(self) -> bool:
        """Waits for this rank's last commit, and returns whether that has been stored."""
        stored = None if self.writer else False
        while self.writer and stored is None:
            stored = self.writer.flush(100)  # Returns now and then, for Ctrl-C.
        return bool(stored)

    @contextlib.contextmanager
    def flushing(self) -> Iterator[None]:
        """Stores the last commit at the end, also if that is a SIGTERM which nobody handles."""

        def flush_and_die(number: int, frame: FrameType | None) -> None:
            signal.signal(number, signal.SIG_DFL)
            self.flush()
            signal.raise_signal(number)

        if (
            self.writer
            and threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        ):
            signal.signal(signal.SIGTERM, flush_and_die)
        try:
            yield
        finally:
            self.flush()
            if signal.getsignal(signal.SIGTERM) is flush_and_die:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


@functools.cache
def current_session() -> Session | None:
    return Session() if StateStore.is_wanted() else None


class StoredCommits:
    """The stored commits of one state."""

    def __init__(self, session: Session, state: State) -> None:
        self.session = session
        self._state = state
        self._key = next(session.state_numbers)
        self._number = 0
        #: Between a commit and its check for new hosts: what its roll call found.
        self._wants_resize: bool | None = None
        #: How many calls of `run` are under way. Outside them nothing is stored.
        self.depth = 0

    def restore(self) -> bool:
        """Gives every rank the newest whole commit on any host, if there is one."""
        store = self.session.store
        found, whole, last_number, damaged, problem = (0, 0), bytearray(), 0, False, ""
        sizes: list[int] = []
        try:
            if store:
                found, whole, sizes, last_number, damaged = store.search(self._key)
        except UsageError as error:
            problem = str(error)
        reports = allgather_object((found, last_number, damaged, problem), "roundel.elastic.search")
        ids, last_numbers, damages, problems = zip(*reports, strict=True)
        if any(problems):
            _refuse(next(filter(None, problems)))
        self._number = max(last_numbers)
        run, number = newest = max(ids)
        if number == 0:
            if any(damages):
                folder = self.session.folders[damages.index(True)]
                _refuse(f"every commit in '{folder}' is damaged; remove them to start afresh")
            return False

        root = ids.index(newest)
        folder = self.session.folders[root]
        parts = broadcast_parts(whole, sizes, root)
        del whole
        try:
            self._load(parts)
        except Exception as error:
            cause = error if isinstance(error, UsageError) else f"loading it raised {error!r}"
            _refuse(
                f"the state in '{folder}' is not this model's: {cause}; "
                "to start afresh, choose another --state-dir"
            )
        if self.session.writer and found != newest:
            self.session.writer.submit(self._key, run, number, parts)
        _say(f"restored commit {number} from '{folder}'")
        return True

    def _load(self, parts: list[bytes]) -> None:
        state = self._state
        header = json.loads(parts[0])
        rest = iter(parts[1:])
        generators = list(itertools.islice(rest, header["ranks"]))
        sections = {name: list(itertools.islice(rest, n)) for name, n in header["sections"].items()}
        require_same("its parts", sorted(sections), sorted(state._roundel_sections()))
        state._roundel_adopt(sections)
        state.restore()
        # A rank that is new keeps what the script has seeded it with.
        stored = pickle.loads(generators[rank()]) if rank() < len(generators) else {}
        for name, source in state._roundel_randomness().items():
            if name in stored:
                source.write(stored[name])

    def commit(self) -> None:
        if self.depth == 0:
            return
        all_present, self._wants_resize = self._call_roll()
        if all_present:
            self._store()

    def check_hosts(self) -> None:
        if self.depth == 0:
            return
        wants_resize, self._wants_resize = self._wants_resize, None
        if wants_resize is None:
            _, wants_resize = self._call_roll(not self._state._roundel_has_summed_gradients())
            if wants_resize:
                self._state._roundel_save()
                self._store()
        if not wants_resize:
            return
        # If no copy could be stored, the job stays where it is, and tries again next time.
        copies = allreduce(np.int32(self.session.flush()), op=Sum, name="roundel.elastic.stored")
        if copies > 0:
            self.session.is_handing_over = True
            raise HostsUpdatedInterrupt(skip_sync=False)

    def hand_over(self) -> NoReturn:
        """Ends this process, so that the launcher can start the next run."""
        StateStore.tell_handed_over()
        # The launcher stops the others as soon as one has left, which is no news for a handler.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with contextlib.suppress(CollectiveError):
            barrier()
        # The script may catch the exception, or have a thread that never ends.
        timer = threading.Timer(_SECONDS_TO_LEAVE, os._exit, [StateStore.HAND_OVER_STATUS])
        timer.name, timer.daemon = "roundel-exit", True
        timer.start()
        raise SystemExit(StateStore.HAND_OVER_STATUS)

    def _call_roll(self, is_ready: bool = True) -> tuple[bool, bool]:
        """Whether all are ready and none has joined, and if so whether the hosts are to change."""
        store = self.session.store
        own = np.array([is_ready, bool(store and store.is_asked_to_resize())], np.int32)
        present, asked = allreduce(own, op=Sum, name="roundel.elastic.commit").tolist()
        return present == size(), present == size() and asked > 0

    def _store(self) -> None:
        state, session = self._state, self.session
        self._number += 1
        own = {name: source.read() for name, source in state._roundel_randomness().items()}
        pickled = pickle.dumps(own, 5)
        splits = np.zeros(size(), np.int64)
        splits[session.writers] = len(pickled)
        copies = np.frombuffer(pickled * len(session.writers), np.uint8)
        generators, sizes = alltoall(copies, splits, "roundel.elastic.randomness")
        if not session.writer:
            return
        sections = state._roundel_sections()
        state._roundel_warn_if_empty(sections)
        header = {"ranks": size(), "sections": {name: len(each) for name, each in sections.items()}}
        parts = [json.dumps(header).encode(), *cut(generators, sizes.tolist())]
        parts += itertools.chain.from_iterable(sections.values())
        session.writer.submit(self._key, session.writer.run, self._number, parts)

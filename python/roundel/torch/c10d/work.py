"""Operations in flight, as `torch.distributed` and DistributedDataParallel expect them."""

import atexit
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from roundel._core import runtime
from roundel._native import Handle
from roundel.errors import CollectiveError, MismatchError
from roundel.torch import _compat
from roundel.torch.c10d.callers import Caller, find_caller
from roundel.torch.c10d.profiling import is_profiling, profiled
from roundel.torch.staging import Delivery, is_on_gpu, on_stream
from roundel.torch.uncompiled import uncompiled

_MAX_UNCLAIMED = 64
_POLL_SECONDS = 0.001

_completing: set[threading.Thread] = set()
_every_pending: "weakref.WeakSet[PendingWork]" = weakref.WeakSet()


class Work(dist.Work):  # type: ignore[misc]
    """`deliver` takes the engine's result to `outputs`. With no handle, that has been done.

    On a GPU the operation began on the side stream `stream`, and ends there. So the streams that
    compute wait for it only when they ask for its result.
    """

    _limit: timedelta | None = None
    #: The program has been given its error, or has a future that will have it.
    _is_reported = False

    def __init__(
        self,
        pending: "PendingWork",
        outputs: list[Tensor],
        handle: Handle | None = None,
        deliver: Callable[[Any], None] | None = None,
        stream: Any = None,
    ) -> None:
        super().__init__()
        self._stream = stream
        self._pending = pending
        self._outputs = outputs
        self._handle = handle
        self._deliver = deliver
        self._error: Exception | None = None
        self._future: Future | None = None
        self._delivery: Delivery | None = None
        self._lock = threading.RLock()

    def _has_ended(self, handle: Handle) -> bool:
        """One that has makes the current stream wait. If the GPU refuses, `settle` will say so."""
        try:
            with on_stream(self._stream):
                return handle.done()
        except RuntimeError:
            return True

    def settle(self) -> None:
        """Waits for the operation, and keeps its error for whoever asks."""
        with self._lock:
            if self._handle is None:
                return
            try:
                with on_stream(self._stream):
                    wait = self._handle.wait
                    result = profiled("wait", None, wait) if is_profiling() else wait()
                    if self._deliver:
                        self._deliver(result)
                    self.note_delivery()
            except Exception as error:
                if not self._has_ended(self._handle):
                    raise  # It came from a signal handler, and the operation goes on.
                self._error = error
            self._handle = self._deliver = None

    def note_delivery(self) -> "Work":
        """The outputs are ready on the current stream. Every stream that waits will follow that."""
        outputs = self._outputs
        if outputs and is_on_gpu(outputs[0]):
            self._delivery = Delivery(outputs)
        return self

    def order_current_stream(self) -> None:
        if self._delivery:
            self._delivery.order_current_stream()

    def poll(self) -> bool:
        if self._lock.acquire(blocking=False):
            try:
                if self._handle is not None and self._has_ended(self._handle):
                    self.settle()
            finally:
                self._lock.release()
        return self._handle is None

    def limit_to(self, timeout: timedelta) -> "Work":
        """For a `wait` that is given none."""
        self._limit = timeout
        return self

    def ends_within(self, seconds: float) -> bool:
        """The watchdog does not take this wait for a deadlock, since it ends by itself."""
        deadline = time.monotonic() + seconds
        while not self.poll():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def is_completed(self) -> bool:
        """Raises if it has failed, since the caller is about to use the outputs."""
        if completed := self.poll():
            self._pending.claim(self)
            self.result()
        return completed

    def has_unreported_error(self) -> bool:
        """Other errors end the group, and so come from every later operation."""
        return isinstance(self._error, MismatchError) and not self._is_reported

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = timeout or self._limit
        if limit and not self.ends_within(limit.total_seconds()):
            self._is_reported = True
            self._pending.claim(self, linger=True)  # So that the group's end does not wait for it.
            raise CollectiveError(f"the operation timed out: it has not ended after {limit}")
        self.result()
        # C++ always passes a timeout, and may ask for the result next.
        self._pending.claim(self, linger=timeout is not None)
        self._pending.check_earlier()
        return True

    def is_success(self) -> bool:
        return self.poll() and self.exception() is None

    def exception(self) -> Exception | None:
        if not self.poll():
            return None
        self._is_reported = True
        return self._error

    def synchronize(self) -> None:
        self.result()

    def result(self) -> list[Tensor]:
        self.settle()
        self._is_reported = True
        if self._error:
            raise self._error
        self.order_current_stream()
        return self._outputs

    @uncompiled
    def get_future(self) -> Future:
        if self._future is None:
            # Only an exception that a callback raises reaches C++ as one. `set_exception` makes it
            # the future's value, on which DistributedDataParallel crashes.
            # Given its GPUs, a future orders the stream of whoever waits for it.
            settled = Future(devices=list({each.device for each in self._outputs if each.is_cuda}))
            self._future = settled.then(_value_or_error)
            self._is_reported = True
            self._pending.claim(self)
            if self.poll() or self._pending.should_wait_here(self._outputs, self._stream):
                self.complete(settled)
            else:
                self._pending.complete_later(self, settled)
        return self._future

    def complete(self, settled: Future) -> None:
        self.settle()
        with on_stream(self._stream):
            try:
                self.order_current_stream()
                if self._stream is not None:
                    self._stream.record_event()
            except Exception as error:
                self._error = self._error or error
            # For each tensor, a future records an event as was just tried. If the GPU has failed,
            # that raises before its callbacks have run, and whoever waits for them would hang.
            settled.set_result(([] if self._error else self._outputs, self._error))


class Receipt(Work):
    """The work of a receive. `ranks` are the group's, in its order."""

    def __init__(
        self,
        pending: "PendingWork",
        tensor: Tensor,
        ranks: list[int],
        sender: Handle | int,
        stream: Any,
    ) -> None:
        senders = [sender] if isinstance(sender, int) else []
        handle = None if isinstance(sender, int) else sender
        super().__init__(pending, [tensor], handle, senders.append, stream)
        self._ranks = ranks
        self._senders = senders

    def source_rank(self) -> int:
        self.result()
        return self._ranks.index(self._senders[0])

    _source_rank = source_rank


class CombinedWork(dist.Work):  # type: ignore[misc]
    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


def _value_or_error(settled: Future) -> list[Tensor]:
    outputs: list[Tensor]
    outputs, error = settled.value()
    if error:
        raise error
    return outputs


class PendingWork:
    """One group's asynchronous operations.

    PyTorch's C++ may hold a `Work` without its Python half, and would wait for ever on one that has
    lost it. So each is kept here until it is claimed, or has ended and is long forgotten.
    """

    def __init__(self, on_one_host: bool) -> None:
        _compat.BACK_END.require()
        self._on_one_host = on_one_host
        self._lock = threading.Lock()
        self._unclaimed: dict[Work, None] = {}
        self._lingering: Work | None = None
        # Of those, in call order: the ones whose end has not been seen here, and the failures.
        self._running: dict[Work, None] = {}
        self._failed: deque[Work] = deque()
        self._promised: deque[tuple[Work, Future]] = deque()
        self._thread: threading.Thread | None = None
        _every_pending.add(self)

    def add(self, work: Work) -> Work:
        self.deliver_ended()
        with self._lock:
            self._unclaimed[work] = self._running[work] = None
            oldest = next(iter(self._unclaimed))
        if len(self._unclaimed) > _MAX_UNCLAIMED and oldest not in self._running:
            self.claim(oldest)
            oldest.order_current_stream()
        return work

    def deliver_ended(self) -> None:
        """Gloo fills outputs as operations end, so scripts use those that they never waited for."""
        while self._running:
            with self._lock:
                oldest = next(iter(self._running), None)
            if oldest is None or not oldest.poll():
                return
            with self._lock:
                self._running.pop(oldest, None)
            if oldest.has_unreported_error():
                self._failed.append(oldest)

    def check_earlier(self) -> None:
        """After an operation that follows the others. Raises an error that nobody has asked for."""
        self.deliver_ended()
        while self._failed:
            if (work := self._failed.popleft()).has_unreported_error():
                work.result()

    def claim(self, work: Work, linger: bool = False) -> None:
        with self._lock:
            self._unclaimed.pop(work, None)
            self._running.pop(work, None)
        if linger:
            self._lingering = work

    def outstanding(self) -> list[Work]:
        with self._lock:
            return [*self._unclaimed, *(work for work, _ in self._promised)]

    def should_wait_here(self, outputs: list[Tensor], stream: Any) -> bool:
        """Whether a future is better completed by the thread that asks for it."""
        on_host = all(output.is_cpu for output in outputs)
        caller = find_caller()
        is_bucket = caller is Caller.PYTORCH and torch._C._current_graph_task_id() >= 0
        return (
            # A callback that waits for another future would wait for its own thread.
            threading.current_thread() is self._thread
            # Results that come through the host must be ordered with this thread's stream.
            or (not on_host and stream is None)
            # The cores that would move the gradients are those that compute them.
            or (on_host and self._on_one_host and is_bucket)
            # A collective that its callback starts, as PowerSGD's do, must precede the next
            # bucket's on every rank.
            or caller is Caller.CUSTOM_HOOK
        )

    def complete_later(self, work: Work, settled: Future) -> None:
        """C++ waits for a future without driving anything, so a thread has to."""
        with self._lock:
            self._promised.append((work, settled))
            if self._thread is None:
                self._thread = threading.Thread(target=self._complete, name="futures", daemon=True)
                _completing.add(self._thread)
                self._thread.start()

    def _complete(self) -> None:
        """Ends when idle, since the watchdog takes a live thread for one that may yet submit."""
        while True:
            Work.complete(*self._promised[0])
            with self._lock:
                self._promised.popleft()
                if not self._promised:
                    self._thread = None
                    break
        _completing.discard(threading.current_thread())


@atexit.register
def _print_unreported_errors() -> None:
    for pending in list(_every_pending) if runtime.has_joined() else []:
        try:
            pending.check_earlier()
        except MismatchError as error:
            print(f"roundel: nothing waited for an operation that failed: {error}", file=sys.stderr)


@atexit.register
def _join_threads() -> None:
    """A thread that is within PyTorch as the interpreter ends would abort the process."""
    if threads := list(_completing):
        runtime.shutdown()
        for thread in threads:
            thread.join()

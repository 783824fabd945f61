"""What the engine's watchdog needs to know of the script: its threads, signals and exceptions."""

import functools
import importlib
import os
import signal
import site
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType, TracebackType

from roundel import _native
from roundel._core import keras_2_errors, workers

# Threads that begin in these modules only serve others, and never run the script's code.
_SERVANTS = ("multiprocessing.queues", "tensorboard", "torch.utils.data.", "tqdm.")
_IDLE_POOL_WORKER = ["concurrent.futures.thread"]
_MAX_CAUSE_LENGTH = 400

_signal_pipe = -1


def inspect(waiting: list[int]) -> tuple[str, list[str]]:
    """Where the script waits, and which threads but `waiting` could still submit an operation.

    `waiting` holds the kernel's ids. It is empty where a framework's runtime waits for the script.
    """
    threads = {thread.ident: thread for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    blocked = frames.get(threading.main_thread().ident or 0)
    others = []
    for ident, frame in frames.items():
        thread = threads.get(ident)
        name = thread.name if thread else f"native {ident:#x}"
        if thread and not _kernel_ids(thread).isdisjoint(waiting):
            blocked = frame
        elif _could_submit(name, frame):
            others.append(_as_utf8(name))
    return (_as_utf8(_place_in_script(blocked)) if blocked else ""), others


def _kernel_ids(thread: threading.Thread) -> set[int | None]:
    """In a rank that was forked, the main thread's `native_id` can still be its parent's."""
    return {thread.native_id, os.getpid() if thread is threading.main_thread() else None}


def _could_submit(name: str, innermost: FrameType) -> bool:
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(innermost)]
    own = [module for module in modules if module != "threading"]
    if name.startswith("roundel-") or own == _IDLE_POOL_WORKER:
        return False
    return not (own and own[-1].startswith(_SERVANTS))


def _place_in_script(innermost: FrameType) -> str:
    """The innermost line outside all libraries, or else outside Roundel."""
    roundel = f"{Path(__file__).parents[1]}/"
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    libraries = (roundel, "<frozen", *(f"{folder}/" for folder in folders))
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(innermost)]
    for skipped in (libraries, roundel):
        for file, line in lines:
            if not file.startswith(skipped):
                return f"{file.removeprefix(f'{Path.cwd()}/')}:{line}"
    return ""


def _as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def signal_pipe() -> int:
    """A descriptor with a byte for each signal that Python catches; -1 if that cannot be had.

    A process has one wakeup descriptor, and an event loop's claim to it comes first.
    """
    global _signal_pipe
    if _signal_pipe >= 0 or threading.current_thread() is not threading.main_thread():
        return _signal_pipe
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    previous = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    if previous >= 0:
        signal.set_wakeup_fd(previous)
        os.close(reading)
        os.close(writing)
    else:
        _signal_pipe = reading
        os.register_at_fork(after_in_child=_disown_signal_pipe)
    return _signal_pipe


def _disown_signal_pipe() -> None:
    """A worker's signals are not its parent's."""
    global _signal_pipe
    if _signal_pipe >= 0:
        signal.set_wakeup_fd(-1)
    _signal_pipe = -1


def _script_goes_on() -> bool:
    """At a prompt it does, and where it has called the hook itself to print an error."""
    if hasattr(sys, "ps1") or sys.flags.inspect:
        return True
    return threading.current_thread() is not threading.main_thread() or any(
        frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _cause(error: BaseException) -> str:
    """One line, which the launcher ends with."""
    said = " ".join("".join(traceback.format_exception_only(error)).split())[:_MAX_CAUSE_LENGTH]
    if keras_2_errors.is_one(error):
        said = f"{said.rstrip('.')}. {keras_2_errors.REMEDY}"
    return _as_utf8(said)


def report_early_exception(error: BaseException) -> None:
    """Before `init()` this process may be no rank, so only one with a known remedy is reported."""
    is_early = report_uncaught_exceptions.cache_info().currsize == 0
    if not is_early or workers.parent_placement() is not None or _script_goes_on():
        return
    if keras_2_errors.is_one(error):
        _native.fail(_cause(error))


@functools.cache
def report_uncaught_exceptions() -> None:
    """Makes an exception that ends the script end the job, at once and under its own name."""
    show = sys.excepthook
    rank_process = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        # After Ctrl-C the other ranks may be saving.
        if os.getpid() != rank_process or _script_goes_on() or isinstance(error, KeyboardInterrupt):
            return
        _native.fail(_cause(error))
        if "mpi4py.MPI" in sys.modules and _native.mpi_launched():
            # Or else it would wait in MPI_Finalize, and mpirun would never hear of the failure.
            importlib.import_module("mpi4py.run").set_abort_status(1)

    sys.excepthook = hook

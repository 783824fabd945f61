"""Runs a Python function as a job, and returns what it returned on each rank."""

import base64
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from roundel._core import keras_2_errors
from roundel.errors import PeerLostError, UsageError

__all__ = ["run"]

Result = TypeVar("Result")

_SERVE = """
import sys
sys.path += [entry for entry in sys.argv[1:] if entry not in sys.path]
import roundel.runner
roundel.runner._serve()
"""
_CALL = "ROUNDEL_CALL"
# Linux allows a variable 128 KiB, and by default 2 MiB for all.
_PIECE_BYTES = 32 << 10
_MAX_INLINE_BYTES = 256 << 10
_FAILED = b"!"  # No pickle starts so.


def run(
    func: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    *,
    max_restarts: int | None = None,
    state_dir: str | os.PathLike[str] | None = None,
) -> list[Result]:
    """Calls `func(*args, **kwargs)` in `num_proc` new interpreters, here or on `hosts`.

    `func` calls `init` itself. Returns the results by rank, or raises RuntimeError with the
    traceback of the rank that failed. The parameters are those of `horovod.run`, and two more
    flags of the launcher. An elastic job returns the results of its first `min_num_proc` ranks.
    """
    for old, new, value in (
        ("np", "num_proc", np),
        ("min_np", "min_num_proc", min_np),
        ("max_np", "max_num_proc", max_np),
        ("network_interface", "network_interfaces", network_interface),
    ):
        if value is not None:
            warnings.warn(f"{old} is deprecated; use {new}", DeprecationWarning, stacklevel=2)
    ranks = num_proc if np is None else np
    if not isinstance(ranks, int) or ranks < 1:
        raise UsageError(f"num_proc must be a whole number of at least 1, not {ranks!r}")
    if use_gloo and use_mpi:
        raise UsageError("use_gloo and use_mpi exclude each other")
    if hosts is not None and hostfile is not None:
        raise UsageError("hosts and hostfile exclude each other")
    least = min_num_proc if min_np is None else min_np
    if np is None and ranks == 1 and isinstance(least, int):
        ranks = max(ranks, least)  # `num_proc` was left at its default.
    if ignored := _given(disable_cache=disable_cache, use_gloo=use_gloo):
        print(f"roundel: ignoring {ignored}: Roundel has no such setting", file=sys.stderr)

    interfaces = network_interfaces or network_interface or None
    if interfaces is not None and not isinstance(interfaces, str):
        interfaces = ",".join(interfaces)
    options = {
        "np": ranks,
        "hosts": hosts,
        "hostfile": hostfile,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interfaces": interfaces,
        "min-np": least,
        "max-np": max_num_proc if max_np is None else max_np,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "blacklist-cooldown-range": " ".join(map(str, cooldown_range or ())) or None,
        "host-discovery-script": host_discovery_script,
        "max-restarts": max_restarts,
        "state-dir": state_dir,
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    flags += [flag for flag, on in (("--verbose", verbose), ("--mpi", use_mpi)) if on]
    call = cloudpickle.dumps((func, tuple(args), dict(kwargs or {})))
    may_leave_host = hosts or hostfile or host_discovery_script or "SLURM_JOB_ID" in os.environ
    with _offered(call, Path.cwd() if may_leave_host else None) as variables:
        return _launch(least or ranks, flags, executable or sys.executable, variables)


def _given(**arguments: object) -> str:
    return ", ".join(name for name, value in arguments.items() if value)


@contextlib.contextmanager
def _offered(call: bytes, shared: Path | None) -> Iterator[dict[str, str]]:
    """Variables that bring `call` to the ranks: in themselves if it is small, else in a file."""
    if len(call) <= _MAX_INLINE_BYTES:
        text = base64.b64encode(call).decode()
        starts = range(0, len(text), _PIECE_BYTES)
        pieces = {f"{_CALL}_{i}": text[at : at + _PIECE_BYTES] for i, at in enumerate(starts)}
        yield {_CALL: str(len(pieces)), **pieces}
        return
    with tempfile.NamedTemporaryFile(prefix=".roundel-call-", dir=shared) as file:
        file.write(call)
        file.flush()
        yield {_CALL: file.name}


def _take_call() -> bytes:
    where = os.environ.pop(_CALL)
    if where.isdecimal():
        return base64.b64decode("".join(os.environ.pop(f"{_CALL}_{i}") for i in range(int(where))))
    if not Path(where).exists():
        raise UsageError(
            f"the function and its arguments are above {_MAX_INLINE_BYTES >> 10} KiB, so the hosts"
            f" must share {Path(where).parent}; or let the function load its own data"
        )
    return Path(where).read_bytes()


def _launch(ranks: int, flags: list[str], python: str, variables: dict[str, str]) -> list[Any]:
    launcher = Path(__file__).parent / "bin" / "roundel"
    # The function may need modules on the caller's path, which another interpreter cannot use.
    path = [os.fspath(entry) for entry in sys.path] if python == sys.executable else []
    # Only this user can enter the folder, so nobody else's pickle is ever loaded.
    with tempfile.TemporaryDirectory(prefix="roundel-") as name:
        status = subprocess.run(
            [launcher, "run", f"--results={name}", *flags, "--", python, "-c", _SERVE, *path],
            env={**os.environ, **variables, "ROUNDEL_PYTHON": sys.executable},
            stdin=subprocess.DEVNULL,
            check=False,
        ).returncode
        return _collect(Path(name), ranks, status)


def _collect(folder: Path, ranks: int, status: int) -> list[Any]:
    if (folder / "error").exists():
        message = (folder / "error").read_text(errors="replace")
        raise UsageError(message) if status == 2 else RuntimeError(message)
    results = {}
    for file in sorted(folder.iterdir(), key=lambda file: file.stat().st_mtime_ns):
        content = file.read_bytes()
        if content.startswith(_FAILED):
            raise RuntimeError(f"rank {file.name} failed:\n{content[1:].decode(errors='replace')}")
        results[int(file.name)] = content
    silent = [rank for rank in range(ranks) if rank not in results]
    if status != 0 or silent:
        raise RuntimeError(f"the job ended with status {status}; no result from ranks {silent}")
    return [pickle.loads(results[rank]) for rank in range(ranks)]


def _serve() -> None:
    result = Path(os.environ.pop("ROUNDEL_RESULT_FILE"))
    try:
        func, args, kwargs = pickle.loads(_take_call())
        result.write_bytes(cloudpickle.dumps(func(*args, **kwargs)))
    except PeerLostError:
        raise  # A consequence, which must not hide its cause.
    except Exception as error:
        text = traceback.format_exc() + (
            keras_2_errors.REMEDY if keras_2_errors.is_one(error) else ""
        )
        result.write_bytes(_FAILED + text.encode(errors="replace"))
        raise

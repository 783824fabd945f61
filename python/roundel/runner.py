"""Runs a Python function as a job, and returns what it returned on each rank."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from roundel.errors import PeerLostError, UsageError

__all__ = ["run"]

Result = TypeVar("Result")

_SERVE = """
import sys
sys.path += [entry for entry in sys.argv[2:] if entry not in sys.path]
import roundel.runner
roundel.runner._serve(sys.argv[1])
"""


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
) -> list[Result]:
    """Calls `func(*args, **kwargs)` in `num_proc` new interpreters on this host.

    `func` calls `init` itself. Returns the results by rank, or raises RuntimeError with the
    traceback of the rank that failed. The parameters are those of `horovod.run`.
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
    if hosts is not None:
        _require_local_slots(hosts, ranks)
    if refused := _given(
        min_num_proc=min_num_proc or min_np,
        max_num_proc=max_num_proc or max_np,
        slots=slots,
        reset_limit=reset_limit,
        cooldown_range=cooldown_range,
        hostfile=hostfile,
        host_discovery_script=host_discovery_script,
    ):
        raise UsageError(f"{refused}: Roundel runs a fixed number of ranks on this host")
    if ignored := _given(
        ssh_port=ssh_port,
        ssh_identity_file=ssh_identity_file,
        disable_cache=disable_cache,
        use_gloo=use_gloo,
        use_mpi=use_mpi,
        mpi_args=mpi_args,
        network_interfaces=network_interfaces or network_interface,
    ):
        print(f"roundel: ignoring {ignored}: the ranks use shared memory", file=sys.stderr)

    flags = ["-np", str(ranks), *(["--verbose"] if verbose else [])]
    if start_timeout is not None:
        flags.append(f"--start-timeout={start_timeout}")
    if output_filename is not None:
        flags.append(f"--output-filename={output_filename}")
    call = cloudpickle.dumps((func, tuple(args), dict(kwargs or {})))
    return _launch(call, ranks, flags, executable or sys.executable)


def _given(**arguments: object) -> str:
    return ", ".join(name for name, value in arguments.items() if value)


def _require_local_slots(hosts: str, ranks: int) -> None:
    total = 0
    for entry in hosts.split(","):
        name, _, slots = entry.strip().rpartition(":")
        if not slots.isdecimal():
            raise UsageError(f"hosts must have the form name:slots,name:slots, not {hosts!r}")
        if name not in ("localhost", "127.0.0.1", socket.gethostname()):
            raise UsageError(f"Roundel runs on one host, and {name!r} is not this one")
        total += int(slots)
    if total < ranks:
        raise UsageError(f"hosts={hosts!r} has {total} slots, too few for {ranks} ranks")


def _launch(call: bytes, ranks: int, flags: list[str], python: str) -> list[Any]:
    launcher = Path(__file__).parent / "bin" / "roundel"
    # Only this user can enter the folder, so nobody else's pickle is ever loaded.
    with tempfile.TemporaryDirectory(prefix="roundel-") as name:
        folder = Path(name)
        # The function may need modules on the caller's path, which another interpreter cannot use.
        path = [os.fspath(entry) for entry in sys.path] if python == sys.executable else []
        (folder / "call").write_bytes(call)
        command = [str(launcher), "run", *flags, "--", python, "-c", _SERVE, name, *path]
        status = subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode
        results = [folder / f"result.{rank}" for rank in range(ranks)]
        if status == 0 and all(result.exists() for result in results):
            return [pickle.loads(result.read_bytes()) for result in results]
        if failures := sorted(folder.glob("failure.*"), key=lambda file: file.stat().st_mtime_ns):
            rank = failures[0].suffix[1:]
            raise RuntimeError(f"rank {rank} failed:\n{failures[0].read_text()}")
        silent = [rank for rank, result in enumerate(results) if not result.exists()]
        raise RuntimeError(f"the job ended with status {status}; no result from ranks {silent}")


def _serve(name: str) -> None:
    folder = Path(name)
    rank = os.environ["ROUNDEL_RANK"]
    try:
        func, args, kwargs = pickle.loads((folder / "call").read_bytes())
        (folder / f"result.{rank}").write_bytes(cloudpickle.dumps(func(*args, **kwargs)))
    except PeerLostError:
        raise  # A consequence, which must not hide its cause.
    except Exception:
        (folder / f"failure.{rank}").write_text(traceback.format_exc())
        raise

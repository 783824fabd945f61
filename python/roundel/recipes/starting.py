"""Starts a command's ranks, and turns what they raise into a message and an exit status."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import roundel
from roundel._core.programs import become
from roundel.errors import CollectiveError, UsageError
from roundel.recipes.flags import given
from roundel.recipes.ranks import EXPECTED, SharedError, status_of, warn


def launcher_flags(flags: argparse.Namespace) -> list[str] | None:
    """The flags for `roundel run`, or None if this process is to be the rank."""
    shape = given(flags, "nnodes", "nproc_per_node")
    restarts = getattr(flags, "max_restarts", None)
    if not (shape or flags.np or flags.hostfile or flags.distributed or restarts):
        if flags.start_timeout:
            raise UsageError("--start-timeout needs ranks to start: give -np")
        return None
    if flags.hostfile and not flags.hostfile.is_file():
        raise UsageError(f"--hostfile {flags.hostfile} is not a file")
    hosts = flags.nnodes or 1
    if hosts > 1 and not flags.hostfile:
        raise UsageError(f"--nnodes {hosts} needs a --hostfile that names the hosts")
    each = flags.nproc_per_node or max(1, (flags.np or 1) // hosts)
    if shape and flags.np not in (None, hosts * each):
        raise UsageError(f"-np {flags.np} is not --nnodes {hosts} times --nproc_per_node {each}")
    flags.np = flags.np or hosts * each
    chosen = ["-np", str(flags.np)]
    if flags.hostfile:
        chosen += [f"--hostfile={flags.hostfile}"]
    if shape or not flags.hostfile or flags.np == 1:
        flags.nnodes, flags.nproc_per_node = hosts, each
        if flags.hostfile:
            chosen += ["--nnodes", str(hosts), "--nproc-per-node", str(each)]
    if flags.start_timeout:
        chosen += ["--start-timeout", str(flags.start_timeout)]
    return chosen + restart_flags(restarts)


def restart_flags(restarts: int | None) -> list[str]:
    return ["--max-restarts", str(restarts)] if restarts else []


def launch_id() -> str | None:
    """What the attempts of a job have in common, if its launcher may start it again."""
    return os.environ.get("ROUNDEL_LAUNCH_ID") or None


def is_restart() -> bool:
    return os.environ.get("ROUNDEL_RESTART_COUNT", "0") not in ("", "0")


def refuse_under_launcher(flags: Sequence[str]) -> None:
    """With these flags each rank would start a job of its own, and all would write one output."""
    if flags and roundel.size() > 1:
        listed = " and ".join(flags)
        raise SharedError(
            f"a launcher has started {roundel.size()} ranks, so leave out {listed}", 2
        )


def launch(flags: Sequence[str], module: str, arguments: Sequence[str]) -> NoReturn:
    """Becomes the launcher, which runs the module on new ranks."""
    roundel.shutdown()
    # -P keeps a folder such as ./keras from being imported.
    python = [sys.executable, "-P"] if sys.version_info >= (3, 11) else [sys.executable]
    become("roundel", "run", "--pass-bad-usage", *flags, "--", *python, "-m", module, *arguments)


def reporting(program: str, action: Callable[[], int | None]) -> int:
    """Runs the action, and returns the status with which this process should exit."""
    try:
        return action() or 0
    except SharedError as error:
        if roundel.rank() == 0:
            print(f"{program}: {error.message}", file=sys.stderr, flush=True)
        roundel.barrier()  # No rank may end the job before rank 0 has spoken.
        return error.status
    except BrokenPipeError:
        return 1
    except (*EXPECTED, CollectiveError) as error:
        print(f"{program}: {error}", file=sys.stderr, flush=True)
        return status_of(error)
    except KeyboardInterrupt:
        warn("interrupted")
        return 1

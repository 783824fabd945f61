"""Lets the processes that a rank starts, such as data-loader workers, know whose they are.

A spawned worker inherits the launcher's variables and runs the script's top level again. Without a
note from its parent it would try to join the job as a second copy of that rank.
"""

import json
import os
from typing import NamedTuple

_NOTE = "ROUNDEL_PARENT_RANK"
_JOB_VARIABLES = (
    "ROUNDEL_JOB_ID",
    "PMIX_NAMESPACE",
    "PMI_FD",
    "SLURM_STEP_ID",
    "TORCHELASTIC_RUN_ID",
)


class Placement(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    homogeneous: bool


def _job() -> list[str | None]:
    """A launcher that a rank starts changes one of these for its own ranks."""
    return [os.environ.get(name) for name in _JOB_VARIABLES]


def leave_note(placement: Placement) -> None:
    os.environ[_NOTE] = json.dumps([os.getpid(), _job(), placement])


def remove_note() -> None:
    if parent_placement() is None:
        os.environ.pop(_NOTE, None)


def parent_placement() -> Placement | None:
    """The placement of the rank that started this process, unless this process is that rank."""
    if _NOTE not in os.environ:
        return None
    pid, job, placement = json.loads(os.environ[_NOTE])
    return Placement(*placement) if pid != os.getpid() and job == _job() else None

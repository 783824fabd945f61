"""Keeps rank 0, which saves the model, from ending with the parameters that it joined with.

Arrays cannot be overwritten, so `join` cannot bring them up to date itself.
"""

from typing import NamedTuple

import numpy as np

import roundel
from roundel import _native
from roundel._native import ReplicaCheck
from roundel.errors import MismatchError
from roundel.process_sets import ProcessSet, global_process_set


class _Arrears(NamedTuple):
    #: The checks of the sets whose broadcast would help, and their counts of those at the join.
    broadcasts: dict[ReplicaCheck, int]

    def are_open(self) -> bool:
        return all(check.broadcasts == count for check, count in self.broadcasts.items())


_arrears: list[_Arrears] = []


def join(process_set: ProcessSet) -> int:
    check = _native.replica_check(process_set.group)
    own = sum(check.steps().values()) if check else 0
    last = roundel.join(process_set=process_set)
    most = roundel.allreduce(
        np.array(own, np.int64), name="roundel.jax.steps", op=roundel.Max, process_set=process_set
    )
    _arrears[:] = filter(_Arrears.are_open, _arrears)
    if check and most > own and roundel.rank() == 0:
        checks = filter(None, [check, _native.replica_check(global_process_set.group)])
        _arrears.append(_Arrears({each: each.broadcasts for each in checks}))
    return last


def settle() -> MismatchError | None:
    """Forgets this job. Returns the error to raise if no broadcast has followed missed steps."""
    is_behind = any(each.are_open() for each in _arrears)
    _arrears.clear()
    if not is_behind:
        return None
    return MismatchError(
        "the replicas differ: rank 0 missed steps while it waited in join(), and no broadcast "
        "followed. Use `params, state = broadcast_parameters((params, state), root_rank=join())`"
    )

"""Refuses Optax transformations that would decide by one rank's gradients, before the reduction.

Nothing leads from a transformation to those around it, so they are looked for among its callers.
What this does not recognize is let through.
"""

import inspect
import itertools
import sys
import traceback
from types import FrameType
from typing import Any

from roundel.errors import UsageError
from roundel.jax import _compat


def _module_of(function: str) -> str:
    """Which of Optax's modules defines this public function."""
    return str(getattr(sys.modules["optax"], function).__module__)


def require_reduction_first(may_clip_first: bool) -> None:
    """For the `update` of a transformation that reduces."""
    _compat.OPTIMIZER.require()
    conditions, chains = _module_of("apply_if_finite"), _module_of("chain")
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == conditions and "max_consecutive_errors" in frame.f_code.co_freevars:
            raise UsageError(
                "optax.apply_if_finite would skip the reduction on the ranks that overflow; put "
                "it inside: hvd.DistributedOptimizer(optax.apply_if_finite(...))"
            )
        if module == chains and not may_clip_first and any(map(_clips, _earlier_links(frame))):
            raise UsageError(
                "this chain clips each rank's gradients before they are reduced; wrap all of it: "
                "hvd.DistributedOptimizer(optax.chain(...)). If that is meant, clip them before "
                "you call update"
            )


def _earlier_links(frame: FrameType) -> list[Any]:
    """The `update` functions that a chain has run before its current one."""
    names = frame.f_locals
    if "update_fns" in names:
        links, current = names["update_fns"], names.get("fn")
    else:  # A named chain.
        links = [getattr(each[1], "update", None) for each in names.get("transforms", ())]
        current = getattr(names.get("tx"), "update", None)
    return list(itertools.takewhile(lambda link: link is not current, links))


def _clips(update: Any) -> bool:
    if not inspect.isfunction(update):
        return False
    wrappers = _module_of("with_extra_args_support")
    if update.__module__ == wrappers and update.__code__.co_freevars == ("tx",):
        # A chain wraps the links that take no extra arguments.
        return _clips(inspect.getclosurevars(update).nonlocals["tx"].update)
    return update.__module__ == _module_of("clip_by_global_norm")

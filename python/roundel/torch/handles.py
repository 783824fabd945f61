"""The integers that stand for operations in flight."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._native import Handle
from roundel.errors import UsageError
from roundel.torch import _compat
from roundel.torch.interception import unobserved
from roundel.torch.uncompiled import uncompiled

_numbers = itertools.count(1)
_handles: dict[int, Handle] = {}
#: By handle, its tensors with their versions at the call, until it is seen to have ended.
_versions: dict[int, list[tuple[Tensor, int]]] = {}


def _has_own_version(tensor: Tensor) -> bool:
    """The parts of one buffer share a version, so a write to one says nothing of another."""
    return tensor.layout is torch.strided and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def register(handle: Handle, tensors: Sequence[Tensor]) -> int:
    _compat.ASYNC_COLLECTIVES.require()
    number = next(_numbers)
    _handles[number] = handle
    with unobserved():
        _versions[number] = [(each, each._version) for each in tensors if not each.is_inference()]
    return number


def _changed(handle: int) -> list[tuple[Tensor, int]]:
    """Comes before the handle is asked, since that may copy a result into the tensors."""
    with unobserved():
        return [
            (tensor, version)
            for tensor, version in _versions.get(handle, ())
            if tensor._version != version and _has_own_version(tensor)
        ]


@uncompiled
def poll(handle: int) -> bool:
    """Whether an operation has ended, so that `synchronize` would not block."""
    if handle not in _handles:
        raise UsageError(f"the handle {handle!r} was never given out, or has been synchronized")
    changed = _changed(handle)
    is_done = _handles[handle].done()
    if is_done:
        _versions[handle] = changed
    return is_done


@uncompiled
def synchronize(handle: int) -> Any:
    """Waits for an operation, and returns its result or raises its error. A group gives a tuple.

    That uses the handle up. For one that is used or unknown, the result is None.
    """
    operation = _handles.get(handle)
    if operation is None:
        return None
    changed = _changed(handle)
    try:
        result = operation.wait()
    finally:
        # After an interrupt the operation goes on, and can be waited for again.
        if operation.done():
            _handles.pop(handle, None)
            _versions.pop(handle, None)
    if changed:
        raise UsageError(
            "a tensor was changed while an asynchronous operation was using it, so the result is "
            "not valid on any rank; change it after synchronize(), or pass a clone"
        )
    return tuple(result) if isinstance(result, list) else result

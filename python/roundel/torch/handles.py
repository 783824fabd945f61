"""The integers that stand for operations in flight."""

import itertools
from typing import Any

from roundel._native import Handle
from roundel.errors import UsageError
from roundel.torch.uncompiled import uncompiled

_numbers = itertools.count(1)
_handles: dict[int, Handle] = {}


def register(handle: Handle) -> int:
    number = next(_numbers)
    _handles[number] = handle
    return number


@uncompiled
def poll(handle: int) -> bool:
    """Whether an operation has ended, so that `synchronize` would not block."""
    if handle not in _handles:
        raise UsageError(f"the handle {handle!r} was never given out, or has been synchronized")
    return _handles[handle].done()


@uncompiled
def synchronize(handle: int) -> Any:
    """Waits for an operation, and returns its result or raises its error. A group gives a tuple.

    That uses the handle up. For one that is used or unknown, the result is None.
    """
    operation = _handles.get(handle)
    if operation is None:
        return None
    try:
        result = operation.wait()
    finally:
        # After an interrupt the operation goes on, and can be waited for again.
        if operation.done():
            _handles.pop(handle, None)
    return tuple(result) if isinstance(result, list) else result

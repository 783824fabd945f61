"""What PyTorch does not tell a back end of its caller, and so is read from the stack."""

import enum
import inspect
import sys
import traceback

import torch.distributed as dist

# Their callbacks start no collective.
_DEFAULT_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
_WAITING_CALLERS = tuple(
    getattr(inspect.unwrap(function), "__code__", None) for function in (dist.send, dist.recv)
)


class Caller(enum.Enum):
    #: PyTorch itself, also through one of its default hooks for DistributedDataParallel.
    PYTORCH = enum.auto()
    #: Code of unknown habits, to which DistributedDataParallel has passed a bucket.
    CUSTOM_HOOK = enum.auto()
    SCRIPT = enum.auto()


def find_caller() -> Caller:
    caller = Caller.PYTORCH
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch.autograd", "torch.nn.parallel")):
            break
        if module != _DEFAULT_HOOKS and any(
            type(value) is dist.GradBucket for value in list(frame.f_locals.values())
        ):
            return Caller.CUSTOM_HOOK
        if not module.startswith(("torch.", "roundel.")):
            caller = Caller.SCRIPT
    return caller


def is_blocking_call() -> bool:
    """For a group's method: whether its caller is `dist.send` or `dist.recv`, which wait at once.

    That spares waking the progress thread, and changes nothing else.
    """
    caller = sys._getframe(1).f_back
    if caller is None:
        return False
    above = caller.f_back
    return caller.f_code in _WAITING_CALLERS or (
        above is not None and above.f_code in _WAITING_CALLERS
    )

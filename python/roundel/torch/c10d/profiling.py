"""Shows operations in `torch.profiler` as Gloo's appear: "roundel:all_reduce", and so on."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.futures import Future

from roundel.torch.nested import tensors_in

Result = TypeVar("Result")

_PREFIX = "roundel"


def is_profiling() -> bool:
    return bool(torch.autograd._profiler_enabled())


def profiled(label: str, inputs: Any, call: Callable[[], Result]) -> Result:
    """Shows a call as an event, with the shapes of `inputs`.

    No event may outlast its call: PyTorch crashes on one that ends after the profiler has stopped.
    """
    name = f"{_PREFIX}:{label}"
    record = torch.autograd._record_function_with_args_enter(name, *tensors_in(inputs))
    ended = Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)
    try:
        return call()
    finally:
        # Tools tell communication from computing by its ending on another thread.
        thread = threading.Thread(target=ended.set_result, args=[None], name="profiler")
        thread.start()
        thread.join()

"""Shows operations in `torch.profiler` as Gloo's appear: "roundel:all_reduce", and so on."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

_PREFIX = "roundel"


def is_profiling() -> bool:
    return bool(torch.autograd._profiler_enabled())


def _tensors_in(inputs: Any) -> Iterator[Tensor]:
    if isinstance(inputs, Tensor):
        yield inputs
    elif isinstance(inputs, list):
        for each in inputs:
            yield from _tensors_in(each)


class Span:
    """An event with the shapes of `inputs`, from now until `end`."""

    def __init__(self, label: str, inputs: Any) -> None:
        name = f"{_PREFIX}:{label}"
        record = torch.autograd._record_function_with_args_enter(name, *_tensors_in(inputs))
        self._ended = Future()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._ended)

    def end(self) -> None:
        """Only an event that ends on another thread may overlap those of the one that began it."""
        thread = threading.Thread(target=self._ended.set_result, args=[None], name="profiler")
        thread.start()
        thread.join()

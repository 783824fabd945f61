"""Shows operations in `torch.profiler`, under names like Gloo's: "roundel:all_reduce"."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def is_profiling() -> bool:
    return bool(torch.autograd._profiler_enabled())


@contextmanager
def profiled(label: str, inputs: Tensor | list[Tensor] | None) -> Iterator[None]:
    """Unlike `record_function`, this gives the profiler the inputs' shapes."""
    tensors = [inputs] if isinstance(inputs, Tensor) else inputs or []
    span = torch.autograd._record_function_with_args_enter(f"roundel:{label}", *tensors)
    try:
        yield
    finally:
        torch.autograd._record_function_with_args_exit(span)

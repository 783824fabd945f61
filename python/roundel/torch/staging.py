"""What the native module asks of PyTorch, beyond reading a row-major tensor in host memory."""

import torch
from torch import Tensor

from roundel.errors import UsageError
from roundel.torch.uncompiled import uncompiled


@uncompiled
def to_host(tensor: Tensor, in_place: bool) -> Tensor:
    """A row-major copy in host memory.

    Elements thus pair up by index, however each rank happens to lay them out.
    """
    if tensor.layout is not torch.strided:
        raise UsageError(
            f"the layout {tensor.layout} is not supported; use sparse_allreduce_async or to_dense()"
        )
    if in_place and any(
        length > 1 and stride == 0
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise UsageError("an expanded tensor cannot be overwritten: its elements share memory")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


@uncompiled
def copy_back(tensor: Tensor, copy: Tensor) -> None:
    """Like the engine's own writes, this is hidden from autograd."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(copy)


def adopt(like: Tensor, buffer: object, shape: list[int]) -> Tensor:
    """Wraps an output of the engine, which is copied only if `like` is on another device."""
    if 0 in shape:
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    # Autograd forbids changing a view that a custom function returns, and `detach` hides the base.
    output = torch.frombuffer(buffer, dtype=like.dtype).view(shape).detach()
    return output if like.is_cpu else output.to(like.device)


def integers(values: list[int], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")

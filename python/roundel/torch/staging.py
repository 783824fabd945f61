"""What the native module asks of PyTorch, beyond reading a row-major tensor in host memory."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from roundel._core import gpus
from roundel._native import cuda_available
from roundel.errors import UsageError
from roundel.torch.nested import tensors_in
from roundel.torch.uncompiled import uncompiled

# The type of device whose memory and streams are the CUDA driver's.
_CUDA = "cuda"


@uncompiled
def row_major_copy(tensor: Tensor, in_place: bool, device: str | None = None) -> Tensor:
    """Lets elements pair up by index, however each rank happens to lay them out."""
    if tensor.layout is not torch.strided:
        raise UsageError(
            f"the layout {tensor.layout} is not supported; use sparse_allreduce_async or to_dense()"
        )
    if in_place and any(
        length > 1 and stride == 0
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise UsageError("an expanded tensor cannot be overwritten: its elements share memory")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device or tensor.device).copy_(
        tensor.detach()
    )


@uncompiled
def to_host(tensor: Tensor, in_place: bool) -> Tensor:
    return row_major_copy(tensor, in_place, "cpu")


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


@functools.cache
def _shares_cuda_driver() -> bool:
    # A build for AMD's GPUs calls those "cuda" too.
    return torch.version.cuda is not None and cuda_available()


def describe_route() -> gpus.Route:
    if not getattr(torch, _CUDA).is_available():
        return gpus.without_gpu("PyTorch", "a build of torch for CUDA")
    if torch.version.cuda is None:
        return gpus.Route("tensors go through host memory: this PyTorch is not built for CUDA")
    return gpus.without_driver() or gpus.Route(
        "tensors stay on the GPU, in the order of its streams"
    )


@uncompiled
def gpu_of(tensor: Tensor) -> int:
    """The number of the tensor's CUDA GPU, or -1 if it has to go through host memory."""
    device = tensor.device
    if device.type != _CUDA or not _shares_cuda_driver():
        return -1
    return int(device.index)


def is_on_gpu(tensor: Tensor) -> bool:
    return not tensor.is_cpu and gpu_of(tensor) >= 0


def is_reachable(tensor: Tensor) -> bool:
    """Whether the engine can use the tensor's memory where it is."""
    return bool(tensor.is_cpu) or gpu_of(tensor) >= 0


@uncompiled
def current_stream(tensor: Tensor) -> Any:
    return getattr(torch, _CUDA).current_stream(tensor.device)


@uncompiled
def new_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


@uncompiled
def new_if_room(like: Tensor, shape: list[int]) -> Tensor | None:
    try:
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    except torch.cuda.OutOfMemoryError:
        return None


# An operation may be synchronized under another stream than it began on. It is completed on its
# own, to which the caching allocator has tied its tensors, and the current one then follows that.


@uncompiled
def new_on_gpu(like: Tensor, shape: list[int], stream: Any) -> Tensor:
    with getattr(torch, _CUDA).stream(stream):
        return torch.empty(shape, dtype=like.dtype, device=like.device)


@uncompiled
def copy_back_on_gpu(tensor: Tensor, copy: Tensor, stream: Any) -> None:
    with getattr(torch, _CUDA).stream(stream):
        copy_back(tensor, copy)


@uncompiled
def follow(stream: Any, results: Any = ()) -> None:
    current = getattr(torch, _CUDA).current_stream(stream.device)
    if current != stream:
        current.wait_stream(stream)
        _keep_for(current, results)


def _keep_for(stream: Any, results: Any) -> None:
    """Keeps the allocator from reusing the tensors' memory while `stream` may be using it."""
    for tensor in tensors_in(results):
        if tensor.device == stream.device and tensor.layout is torch.strided:
            tensor.record_stream(stream)


_side_streams: dict[torch.device, Any] = {}


def side_stream(tensor: Tensor) -> Any:
    """A stream that follows the current one as it is now, and can wait without holding that up."""
    device = tensor.device
    if device not in _side_streams:
        _side_streams[device] = getattr(torch, _CUDA).Stream(device, priority=-1)
    _side_streams[device].wait_stream(current_stream(tensor))
    return _side_streams[device]


def side_stream_for(inputs: Tensor | list[Tensor] | None) -> Any:
    """None unless they are all on one GPU."""
    tensors = [inputs] if isinstance(inputs, Tensor) else inputs
    if not tensors or not is_on_gpu(tensors[0]):
        return None
    return side_stream(tensors[0]) if len({each.device for each in tensors}) == 1 else None


def follow_side_streams() -> None:
    for stream in list(_side_streams.values()):
        follow(stream)


def on_stream(stream: Any) -> contextlib.AbstractContextManager[None]:
    """Does nothing for None, which `side_stream_for` gives off the GPU."""
    return contextlib.nullcontext() if stream is None else _on_gpu_stream(stream)


@contextlib.contextmanager
def _on_gpu_stream(stream: Any) -> Iterator[None]:
    """Also chooses its GPU, or else a new thread would start a context on GPU 0 as it leaves."""
    module = getattr(torch, _CUDA)
    with module.device(stream.device), module.stream(stream):
        yield


class Delivery:
    """The point in the current stream from which some tensors on a GPU hold their results."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensor = tensors[0]
        stream = current_stream(self._tensor)
        _keep_for(stream, tensors)
        self._event = stream.record_event()

    def order_current_stream(self) -> None:
        current_stream(self._tensor).wait_event(self._event)

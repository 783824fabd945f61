"""Orders a reduction after the CUDA streams on which autograd produced its gradients."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from roundel.torch import staging


def any_on_gpu(tensors: Iterable[Tensor]) -> bool:
    is_in_use = getattr(torch, staging._CUDA).is_initialized()
    return is_in_use and any(each.device.type == staging._CUDA for each in tensors)


class GradientStreams:
    """The engine orders an operation after the current stream only. A gradient is accumulated on
    the stream of its parameter's forward use, which is current in that parameter's hooks."""

    def __init__(self) -> None:
        self._streams: dict[int, Any] = {}

    def hook(self, position: int) -> Callable[[Tensor], None]:
        streams, current_stream = self._streams, getattr(torch, staging._CUDA).current_stream

        def note(parameter: Tensor) -> None:
            if (gpu := parameter.get_device()) >= 0:
                streams[position] = current_stream(gpu)

        return note

    def wait_for(self, positions: Iterable[int] | None = None) -> None:
        """Makes the current stream wait for these gradients, or for all. The host goes on."""
        if self._streams:
            streams = (
                self._streams.values() if positions is None else map(self._streams.get, positions)
            )
            for stream in set(streams) - {None}:
                staging.follow(stream)

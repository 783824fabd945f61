"""Pickles tensors so that a snapshot copies each once, and restores it in host memory."""

import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel.elastic._snapshot import Reducers


def _memory_of(tensor: Tensor) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def rebuild(dtype: str, shape: tuple[int, ...], memory: Any) -> Tensor:
    """Stored commits refer to this function by its module and name."""
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    _memory_of(tensor)[:] = np.frombuffer(memory, np.uint8)
    return tensor


def _reduce(tensor: Tensor) -> Any:
    if tensor.layout is not torch.strided or tensor.is_quantized:
        return tensor.cpu().__reduce_ex__(5)
    memory = _memory_of(tensor.detach().cpu().resolve_conj().contiguous())
    dtype = str(tensor.dtype).removeprefix("torch.")
    return rebuild, (dtype, tuple(tensor.shape), pickle.PickleBuffer(memory))


REDUCERS: Reducers = {Tensor: _reduce}

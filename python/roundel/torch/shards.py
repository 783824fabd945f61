"""Which tensors are embedding shards, and so differ by rank on purpose."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: Every DistributedEmbedding. They are kept here so that the guards need not import that module.
layers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def all_shards() -> list[Tensor]:
    """The parameters that belong to this rank alone, in all layers."""
    return [held for layer in layers for shard, held in layer._held() if not shard.replicated]


def shard_test() -> Callable[[object], bool]:
    """It goes by memory, since a state dict holds other tensors than the parameters themselves."""
    shards = [shard.detach() for shard in all_shards()]

    def is_shard(value: object) -> bool:
        if not shards or not isinstance(value, Tensor) or value.layout is not torch.strided:
            return False
        if torch.nn.parameter.is_lazy(value):
            return False
        return any(value.device == each.device and value.is_set_to(each) for each in shards)

    return is_shard

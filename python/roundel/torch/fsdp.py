"""Recognises the shards of PyTorch's own sharded models, which are no replicas."""

import sys
from collections.abc import Iterable

import torch

from roundel.errors import UsageError
from roundel.torch import _compat


def _is_shard(value: object) -> bool:
    # Nothing is a DTensor unless the script has loaded its module, which has had two names.
    modules = map(sys.modules.get, ("torch.distributed.tensor", "torch.distributed._tensor"))
    kinds = tuple(module.DTensor for module in modules if hasattr(module, "DTensor") and module)
    return isinstance(value, kinds) or getattr(value, "_fsdp_flattened", False)


def refuse_fsdp(values: Iterable[object], remedy: str) -> None:
    # PyTorch's compiler loads that module too, but nothing is sharded without a process group.
    has_wrapper = hasattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel")
    if has_wrapper and torch.distributed.is_initialized():
        _compat.FSDP.require()
    if any(map(_is_shard, values)):
        raise UsageError(
            "these parameters are sharded by FSDP (FullyShardedDataParallel, fully_shard) or are "
            f"DTensors, so each rank holds a different part of them; {remedy}"
        )

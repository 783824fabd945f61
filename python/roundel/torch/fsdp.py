"""Recognises the shards of PyTorch's own sharded models, which are no replicas."""

import sys
from collections.abc import Iterable

from roundel.errors import UsageError


def _is_shard(value: object) -> bool:
    # Nothing is a DTensor unless the script has loaded its module, which has had two names.
    modules = map(sys.modules.get, ("torch.distributed.tensor", "torch.distributed._tensor"))
    kinds = tuple(module.DTensor for module in modules if hasattr(module, "DTensor") and module)
    return isinstance(value, kinds) or getattr(value, "_fsdp_flattened", False)


def refuse_fsdp(values: Iterable[object], remedy: str) -> None:
    if any(map(_is_shard, values)):
        raise UsageError(
            "these parameters are sharded by FSDP (FullyShardedDataParallel, fully_shard) or are "
            f"DTensors, so each rank holds a different part of them; {remedy}"
        )

"""The optimizer and the broadcast for a model in which some parameters are shards."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from roundel.errors import UsageError
from roundel.options import Average, Max
from roundel.runtime import size
from roundel.torch import optimizer as replicated
from roundel.torch.embedding._distributed import all_shards
from roundel.torch.functions import broadcast_parameters
from roundel.torch.mpi_ops import allreduce_
from roundel.torch.reducer import is_finite
from roundel.torch.wrappers import ReducingWrapper


class _KeepingShards(ReducingWrapper):
    """Leaves the gradients of shards, which are complete as they are, out of the reduction."""

    _roundel_has_shards = True

    def _roundel_parameters(self) -> list[Tensor]:
        shards = set(map(id, all_shards()))
        return [each for each in super()._roundel_parameters() if id(each) not in shards]

    def _roundel_before_scaler(self) -> None:
        """An overflow in one rank's shard must make all skip the step."""
        super()._roundel_before_scaler()
        gradients = [each.grad for each in super()._roundel_parameters() if each.grad is not None]
        overflowed = torch.tensor(not all(map(is_finite, gradients)), device="cpu")
        if allreduce_(overflowed, name="roundel.overflow", op=Max):
            for gradient in gradients:
                gradient.detach().mul_(torch.inf)
            self._roundel_reducer.finished_for_scaler = True


def DistributedOptimizer(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    """`roundel.torch.DistributedOptimizer`, for parameters among which some are shards."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("LBFGS needs every parameter on every rank, and so cannot train shards")
    wrapper = replicated.DistributedOptimizer(optimizer, *args, **kwargs)
    exchange = wrapper._roundel_exchange
    if exchange.op != Average or exchange.process_set.size() != size():
        raise UsageError("sharded tables need op=Average, over all ranks")
    wrapper.__class__ = type(type(wrapper).__name__, (_KeepingShards, type(wrapper)), {})
    wrapper._roundel_listed = []
    wrapper._roundel_follow()
    return wrapper


def broadcast_variables(
    model_vars: Mapping[str, Tensor] | Iterable[Any], root_rank: int = 0
) -> None:
    """`broadcast_parameters`, of everything but shards."""
    shards = [shard.detach() for shard in all_shards()]

    def is_shard(entry: Any) -> bool:
        # By memory, since a state dict holds other tensors than the parameters themselves.
        value = entry[1] if isinstance(entry, tuple) else entry
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            return False
        return any(value.device == each.device and value.is_set_to(each) for each in shards)

    entries = model_vars.items() if isinstance(model_vars, Mapping) else model_vars
    broadcast_parameters([entry for entry in entries if not is_shard(entry)], root_rank)

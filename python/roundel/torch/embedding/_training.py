"""The optimizer and the broadcast for a model in which some parameters are shards."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from roundel._core.runtime import size
from roundel.errors import UsageError
from roundel.options import Average
from roundel.torch import clipping
from roundel.torch import optimizer as replicated
from roundel.torch.functions import broadcast_parameters
from roundel.torch.shards import all_shards, layers, shard_test
from roundel.torch.wrappers import ReducingWrapper

_WHOLE_TENSOR_OPTIMIZERS = frozenset({"adafactor", "lamb", "lars", "muon"})

# A norm has to take in all ranks' shards, also where DistributedDataParallel serves the rest.
clipping.install()


class _KeepingShards(ReducingWrapper):
    """Leaves the gradients of shards, which are complete as they are, out of the reduction."""

    def _roundel_parameters(self) -> list[Tensor]:
        shards = set(map(id, all_shards()))
        return [each for each in super()._roundel_parameters() if id(each) not in shards]

    def _roundel_share_overflow(self) -> None:
        """An overflow in one rank's shard must make all skip the step."""
        super()._roundel_share_overflow()
        self._roundel_spread_overflow(super()._roundel_parameters())


def _refuse_whole_table_statistics(optimizer: torch.optim.Optimizer) -> None:
    names = [kind.__name__ for kind in type(optimizer).__mro__]
    name = next((each for each in names if each.lower() in _WHOLE_TENSOR_OPTIMIZERS), None)
    if name is None:
        return
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for layer in layers:
        if any(id(held) in trained and layer._tables.is_cut(s.table) for s, held in layer._held()):
            raise UsageError(
                f"{name} works on whole tables, but one is cut into slices: train the tables with "
                "an optimizer that works element by element"
            )


def DistributedOptimizer(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    """`roundel.torch.DistributedOptimizer`, for parameters among which some are shards."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("LBFGS needs every parameter on every rank, and so cannot train shards")
    _refuse_whole_table_statistics(optimizer)
    wrapper = replicated.DistributedOptimizer(optimizer, *args, **kwargs, _kind=_KeepingShards)
    allreduce = wrapper._roundel_allreduce
    if allreduce.op != Average or allreduce.process_set.size() != size():
        raise UsageError("sharded tables need op=Average, over all ranks")
    return wrapper


def broadcast_variables(
    model_vars: Mapping[str, Tensor] | Iterable[Any], root_rank: int = 0
) -> None:
    """`broadcast_parameters`, of everything but shards."""
    is_shard = shard_test()

    def is_own(entry: Any) -> bool:
        name, value = entry if isinstance(entry, tuple) else ("", entry)
        # A module's extra state, such as a vocabulary, is in a state dict only as a copy.
        return is_shard(value) or str(name).rpartition(".")[2] == "_extra_state"

    entries = model_vars.items() if isinstance(model_vars, Mapping) else model_vars
    broadcast_parameters([entry for entry in entries if not is_own(entry)], root_rank)

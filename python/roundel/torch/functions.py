"""Makes the ranks' models and optimizers equal, and checks that they are."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from roundel._core import replicas
from roundel._core.objects import allgather_object, broadcast_object
from roundel._native import Collective, call
from roundel.errors import UsageError
from roundel.process_sets import ProcessSet, global_process_set
from roundel.torch import forms, handover, staging
from roundel.torch.complex_pairs import as_pairs
from roundel.torch.fsdp import refuse_fsdp
from roundel.torch.optimizer_state import copy_state
from roundel.torch.shards import shard_test

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "check_replicas",
]


def _in_common_order(params: object) -> list[Any]:
    if isinstance(params, Mapping):
        params = list(params.items())
    if not isinstance(params, list):
        raise UsageError(
            "params must be a dict, such as model.state_dict(), or a list of tensors or of "
            f"(name, tensor), not a {type(params).__name__}"
        )
    pairs = [each if isinstance(each, tuple) else (None, each) for each in params]
    for name, value in pairs:
        if not isinstance(value, Tensor):
            raise UsageError(
                f"{'an entry' if name is None else repr(name)} of params is a "
                f"{type(value).__name__}, not a tensor; send it with broadcast_object"
            )
    return [tensor for _, tensor in sorted(pairs, key=lambda pair: str(pair[0]))]


def broadcast_parameters(
    params: Mapping[str, Tensor] | list[Any],
    root_rank: int,
    *,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites a dict of tensors, or a list of tensors or of (name, tensor), with the root's."""
    name = "roundel.parameters"
    try:
        tensors = _in_common_order(params)
        refuse_fsdp(tensors, "broadcast the model before you shard it")
        if len(process_set.group.ranks) > 1 and any(map(shard_test(), tensors)):
            raise UsageError(
                "this would overwrite each rank's embedding shards; use broadcast_variables of "
                "roundel.torch.embedding"
            )
    except UsageError as error:
        process_set.group.decline(Collective.BROADCAST, name, str(error))
        raise
    call(
        process_set.group, forms.GROUPED_BROADCAST_IN_PLACE, as_pairs(tensors), name, root=root_rank
    )


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's state and group options, such as the learning rate.

    The root describes its state, so no rank has to take a step to create one. For the same reason
    `model`, from which Horovod learns which gradients are sparse, makes no difference.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("the state of torch.optim.LBFGS cannot be broadcast")
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(map(shard_test(), parameters)):
        raise UsageError("this would overwrite the state of each rank's embedding shards")
    refuse_fsdp(parameters, "load each rank's state with torch.distributed.checkpoint")
    if (owner := handover.owner_of(optimizer.state)) is None:
        copy_state(optimizer, parameters, root_rank, process_set)
    else:
        owner._roundel_broadcast_state(parameters, root_rank)


def _as_array(value: object) -> Any:
    if not isinstance(value, Tensor):
        return repr(value)
    tensor = staging.to_host(value.to_dense(), in_place=False)
    # NumPy has no bfloat16, and only the bits matter.
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def _flattened(pairs: Iterable[tuple[Any, Any]], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in pairs:
        if isinstance(value, Mapping):
            # The order of an optimizer's state depends on when each parameter was first used.
            items = sorted(value.items(), key=lambda item: str(item[0]))
            yield from _flattened(items, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _as_array(value)


def check_replicas(
    replica: torch.nn.Module | Mapping[str, Any] | Iterable[tuple[str, Tensor]],
    process_set: ProcessSet = global_process_set,
) -> None:
    """Raises on every member if the ranks' bits differ, and names the first tensor where they do.

    It takes a model, an optimizer, the state dict of either, or pairs of a name and a tensor.
    """
    state = replica.state_dict() if hasattr(replica, "state_dict") else replica
    pairs = state.items() if isinstance(state, Mapping) else state
    replicas.check_replicas(_flattened(pairs), process_set)

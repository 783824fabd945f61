"""Makes the ranks' models and optimizers equal, and checks that they are."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel import replicas
from roundel._native import Collective, call
from roundel.errors import UsageError
from roundel.objects import allgather_object, broadcast_object
from roundel.process_sets import ProcessSet, global_process_set
from roundel.runtime import rank
from roundel.torch import forms, staging
from roundel.torch.complex_pairs import as_pairs
from roundel.torch.fsdp import refuse_fsdp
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


class _Blank(NamedTuple):
    """Stands for a tensor while the structure around it travels as an object."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(function, item) for item in value)
    return function(value)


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
    name = "roundel.optimizer_state"
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    if any(map(shard_test(), parameters)):
        raise UsageError("this would overwrite the state of each rank's embedding shards")
    refuse_fsdp(parameters, "load each rank's state with torch.distributed.checkpoint")
    shapes = [[tuple(parameter.shape) for parameter in group["params"]] for group in groups]
    tensors: list[Tensor] = []

    def take_out(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            return value
        tensors.append(value)
        return _Blank(tuple(value.shape), value.dtype, value.is_cpu)

    def filled(value: Any, device: torch.device) -> Any:
        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, _Blank):
                return leaf
            place = "cpu" if leaf.on_host else device
            tensors.append(torch.empty(leaf.shape, dtype=leaf.dtype, device=place))
            return tensors[-1]

        return _map_leaves(fill, value)

    # `load_state_dict` is avoided: it casts the state, and would leave the root with other bits.
    is_root = rank() == root_rank
    outline = None
    if is_root:
        options = [{key: group[key] for key in group if key != "params"} for group in groups]
        states = [optimizer.state.get(parameter) for parameter in parameters]
        outline = shapes, _map_leaves(take_out, options), _map_leaves(take_out, states)
    root_shapes, options, states = broadcast_object(outline, root_rank, name, process_set)
    if root_shapes != shapes:
        fault = f"the optimizer's parameters or groups differ from those of rank {root_rank}"
        process_set.group.decline(Collective.BROADCAST, name, fault)
        raise UsageError(fault)
    if not is_root:
        options = filled(options, parameters[0].device)
        states = [
            filled(state, each.device) for state, each in zip(states, parameters, strict=True)
        ]
    call(
        process_set.group, forms.GROUPED_BROADCAST_IN_PLACE, as_pairs(tensors), name, root=root_rank
    )
    if is_root:
        return
    for group, group_options in zip(groups, options, strict=True):
        group.update(group_options)
    for parameter, state in zip(parameters, states, strict=True):
        if state is None:
            optimizer.state.pop(parameter, None)
        else:
            optimizer.state[parameter] = state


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

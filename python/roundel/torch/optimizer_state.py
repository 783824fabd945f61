"""Copies an optimizer's state from one rank to the others, which need not have any yet."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._core.objects import broadcast_object
from roundel._core.runtime import rank
from roundel._native import Collective, call
from roundel.errors import UsageError
from roundel.process_sets import ProcessSet
from roundel.torch import forms
from roundel.torch.complex_pairs import as_pairs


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


def copy_state(
    optimizer: torch.optim.Optimizer,
    parameters: list[Tensor],
    root_rank: int,
    process_set: ProcessSet,
) -> None:
    """Copies the groups' options, and the state of `parameters`, which pair up by position."""
    name = "roundel.optimizer_state"
    groups = optimizer.param_groups
    shapes = [len(group["params"]) for group in groups], [each.shape for each in parameters]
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
        options = filled(options, groups[0]["params"][0].device)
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

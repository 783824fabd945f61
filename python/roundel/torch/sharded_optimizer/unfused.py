"""The optimizer's own step on this rank's parts of the parameters, and an allgather."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._native import call
from roundel.process_sets import ProcessSet
from roundel.torch import forms
from roundel.torch.sharded_optimizer.fused import MASTER
from roundel.torch.sharded_optimizer.partition import Cut
from roundel.torch.sharded_optimizer.state import State
from roundel.torch.sharded_optimizer.trial import unhooked_step


def _leave_full_precision(state: State, parameter: Tensor, scalar_keys: set[str]) -> None:
    """The fused step keeps float32 for bfloat16 weights, which PyTorch's cannot use."""
    if state.pop(MASTER, None) is None:
        return
    for key, value in state.items():
        if isinstance(value, Tensor) and key not in scalar_keys:
            state[key] = value.to(parameter.dtype)


def step(
    optimizer: Any,
    kind: type,
    work: Sequence[tuple[State, Tensor, Cut]],
    gradients: Sequence[Tensor],
    scalar_keys: set[str],
    process_set: ProcessSet,
) -> None:
    """`work` has the group, the parameter and its cut, and `gradients` this rank's reduced parts.

    An empty part is stepped too, so that its counters are those of the other ranks.
    """
    states, groups = optimizer.state, optimizer.param_groups
    listed = [group["params"] for group in groups]
    weights = [cut.weights_of(parameter).detach().view(-1) for _, parameter, cut in work]
    parts: list[Tensor] = []
    try:
        optimizer.state = defaultdict(dict)
        for group in groups:
            group["params"] = []
        for (group, parameter, cut), flat, gradient in zip(work, weights, gradients, strict=True):
            parts.append(torch.nn.Parameter(flat[cut.own]))
            parts[-1].grad = gradient
            group["params"].append(parts[-1])
            if parameter in states:
                _leave_full_precision(states[parameter], parameter, scalar_keys)
                optimizer.state[parts[-1]] = states[parameter]
        unhooked_step(kind)(optimizer)
        for (_, parameter, _), part in zip(work, parts, strict=True):
            if part in optimizer.state:
                states[parameter] = optimizer.state[part]
    finally:
        optimizer.state = states
        for group, parameters in zip(groups, listed, strict=True):
            group["params"] = parameters

    own = [part.detach().clone() for part in parts]
    form = forms.GROUPED_ALLGATHER_FROM_ACTIVE
    gathered = call(process_set.group, form, own, "roundel.sharded.weights", into=weights)
    for flat, values in zip(weights, gathered, strict=True):
        if values is not flat:
            flat.copy_(values)

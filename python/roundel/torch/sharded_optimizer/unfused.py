"""The optimizer's own step on this rank's parts of the parameters, and an allgather."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from roundel._native import call
from roundel.process_sets import ProcessSet
from roundel.torch import forms
from roundel.torch.sharded_optimizer.fused import MASTER
from roundel.torch.sharded_optimizer.partition import Cut
from roundel.torch.sharded_optimizer.parts import as_part
from roundel.torch.sharded_optimizer.state import State
from roundel.torch.sharded_optimizer.trial import guard_for, unhooked_step


def _leave_full_precision(state: State, parameter: Tensor, scalar_keys: set[str]) -> None:
    """The fused step keeps float32 for bfloat16 weights, which PyTorch's cannot use."""
    if state.pop(MASTER, None) is None:
        return
    for key, value in state.items():
        if isinstance(value, Tensor) and key not in scalar_keys:
            state[key] = value.to(parameter.dtype)


@contextmanager
def _narrowed(
    parameters: list[Tensor], parts: list[Tensor], gradients: Sequence[Tensor]
) -> Iterator[None]:
    """The objects stay the same, since an optimizer may know them or their attributes."""
    wholes = [(each, each.data, each.grad) for each in parameters]
    try:
        for parameter, part, gradient in zip(parameters, parts, gradients, strict=True):
            parameter.grad = None
            parameter.data, parameter.grad = part, gradient
        yield
    finally:
        for parameter, weights, gradient in wholes:
            parameter.grad = None
            parameter.data, parameter.grad = weights, gradient


@contextmanager
def _holding_only(groups: list[State], parameters: list[Tensor]) -> Iterator[None]:
    """The others may have had their step, fused."""
    listed, kept = [group["params"] for group in groups], set(map(id, parameters))
    try:
        for group in groups:
            group["params"] = [each for each in group["params"] if id(each) in kept]
        yield
    finally:
        for group, held in zip(groups, listed, strict=True):
            group["params"] = held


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
    weights = [cut.weights_of(parameter).detach().view(-1) for _, parameter, cut in work]
    parts = [flat[cut.own] for flat, (_, _, cut) in zip(weights, work, strict=True)]
    parameters = [parameter for _, parameter, _ in work]
    for parameter in parameters:
        _leave_full_precision(optimizer.state.get(parameter, {}), parameter, scalar_keys)
    with _holding_only(optimizer.param_groups, parameters), _narrowed(parameters, parts, gradients):
        with guard_for(kind):
            unhooked_step(kind)(optimizer)
        own = [each.detach().clone() for each in parameters]
    for parameter, part in zip(parameters, parts, strict=True):
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and key not in scalar_keys and value.shape == part.shape:
                as_part(value)

    form = forms.GROUPED_ALLGATHER_FROM_ACTIVE
    gathered = call(process_set.group, form, own, "roundel.sharded.weights", into=weights)
    for flat, values in zip(weights, gathered, strict=True):
        if values is not flat:
            flat.copy_(values)

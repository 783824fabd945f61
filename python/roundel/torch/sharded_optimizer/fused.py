"""SGD, Adam and AdamW as the engine's own step, in which weights travel back in place of sums."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from roundel._native import StepRule, count_step, optimizer_step
from roundel.torch import forms
from roundel.torch.gradient_allreduce import GradientAllreduce
from roundel.torch.sharded_optimizer.partition import Cut
from roundel.torch.sharded_optimizer.parts import as_part
from roundel.torch.sharded_optimizer.state import State, States

#: In the state of a bfloat16 parameter, its weights in float32.
MASTER = "master_weights"
_TYPES = torch.float32, torch.bfloat16


def can_fuse(kind: type, group: State) -> bool:
    """A subclass may step differently."""
    return kind in (SGD, Adam, AdamW) and not (group.get("amsgrad") or group.get("differentiable"))


def can_hold(parameter: Tensor) -> bool:
    return bool(parameter.is_cpu and parameter.dtype in _TYPES)


def _floats(state: State, key: str, cut: Cut) -> Tensor:
    values = state.get(key)
    if values is None:
        values = torch.zeros(cut.own.stop - cut.own.start, dtype=torch.float32, device="cpu")
    elif values.dtype is torch.float32:
        return values
    values = state[key] = as_part(values.float())
    return values


class _Rules:
    """A group's, by the step of a parameter, which for SGD counts only up to 2."""

    def __init__(self, kind: type, group: State) -> None:
        self._group = group
        self._is_adam = kind is not SGD
        self._decouples = kind is AdamW or bool(group.get("decoupled_weight_decay"))
        self._by_step: dict[float, StepRule] = {}

    def _make(self, step: float) -> StepRule:
        group = self._group
        rate, decay = float(group["lr"]), float(group["weight_decay"])
        maximize = bool(group.get("maximize"))
        if not self._is_adam:
            return StepRule(
                maximize=maximize,
                nesterov=bool(group["nesterov"]),
                rate=rate,
                weight_decay=decay,
                beta1=float(group["momentum"]),
                dampening=float(group["dampening"]) if step > 1 else 0.0,
            )
        beta1, beta2 = map(float, group["betas"])
        return StepRule(
            adam=True,
            maximize=maximize,
            rate=rate / (1 - beta1**step),
            weight_decay=0.0 if self._decouples else decay,
            decoupled_decay=rate * decay if self._decouples else 0.0,
            beta1=beta1,
            beta2=beta2,
            root_scale=1 / math.sqrt(1 - beta2**step),
            epsilon=float(group["eps"]),
        )

    def advance(self, state: State, cut: Cut) -> tuple[StepRule, Tensor | None, Tensor | None]:
        """Counts a parameter's step. Returns its rule and its moments."""
        first = second = None
        if self._is_adam:
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            step = count_step(forms.OPTIMIZER_STEP, state["step"])
            if step is None:
                step = state["step"].item() + 1
                state["step"].fill_(step)
            first, second = _floats(state, "exp_avg", cut), _floats(state, "exp_avg_sq", cut)
        else:
            step = 1 if state.get("momentum_buffer") is None else 2
            if self._group["momentum"] != 0:
                first = _floats(state, "momentum_buffer", cut)
        rule = self._by_step.get(step)
        if rule is None:
            rule = self._by_step[step] = self._make(step)
        return rule, first, second


def step(
    kind: type,
    states: States,
    work: Sequence[tuple[State, Tensor, Cut]],
    gradients: Sequence[Tensor],
    reduction: GradientAllreduce,
    are_reduced: bool,
) -> None:
    """`work` has the group, the parameter and its cut. Reduced gradients are this rank's parts."""
    rules: dict[int, _Rules] = {}
    entries: list[tuple[Any, ...]] = []
    for (group, parameter, cut), gradient in zip(work, gradients, strict=True):
        if id(group) not in rules:
            rules[id(group)] = _Rules(kind, group)
        state = states.get(parameter, {})
        was_empty = not state
        rule, first, second = rules[id(group)].advance(state, cut)
        master = _floats(state, MASTER, cut) if parameter.dtype is torch.bfloat16 else None
        if was_empty and state:
            states[parameter] = state
        entries.append(
            (cut.weights_of(parameter), gradient, cut.splits, rule, first, second, master)
        )
    factor = reduction.predivide_factor
    optimizer_step(
        reduction.process_set.group,
        forms.OPTIMIZER_STEP,
        entries,
        "roundel.sharded.step",
        reduction.op,
        1 / factor,
        factor,
        are_reduced,
    )

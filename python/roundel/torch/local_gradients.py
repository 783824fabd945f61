"""Guards gradients that a backward pass has left unreduced, as with left-over micro-batches.

Reading one communicates nothing, since a rank may log by itself. The first write in place has them
reduced before it takes effect, which makes scaling, masking and clamping right. What is computed
from a measure of the unreduced values, such as their norm, cannot be put right, and is refused.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from roundel.errors import UsageError
from roundel.torch.interception import (
    Observer,
    Use,
    attach,
    is_observed_by,
    memory_of,
    unobserved,
)

_VIEWS = frozenset(
    {
        *("data", "detach", "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "t"),
        *("T", "mT", "transpose", "permute", "narrow", "select", "getitem", "real", "imag"),
    }
)
# Those of them that never copy.
_ALIASING = _VIEWS - {"reshape", "flatten", "getitem"}
# With one gradient for an operand, these give the same before an average as after it.
_LINEAR = _VIEWS | {
    *("mul", "rmul", "imul", "div", "idiv", "truediv", "itruediv", "true_divide", "neg", "copy"),
    *("clone", "to", "float", "double", "contiguous", "coalesce", "to_dense", "zero"),
}
_ADDITIONS = frozenset({"add", "radd", "iadd", "sub", "isub"})
# What `Module.to` and its like do to a gradient.
_CONVERSIONS = frozenset({"cpu", "cuda", "half", "bfloat16", "has_compatible_shallow_copy_type"})
_AFTER_THE_STEP = _LINEAR | _CONVERSIONS | {"setitem"}
_TESTS = frozenset({"isfinite", "isinf", "isnan"})


def refusal(what: str) -> UsageError:
    return UsageError(
        f"{what} this rank's own gradients, which were not reduced yet, as after fewer backward "
        "passes than backward_passes_per_step; call optimizer.synchronize() before you read them, "
        "or clip with torch.nn.utils.clip_grad_norm_ or clip_grad_value_"
    )


class LocalGradients(Observer):
    def __init__(
        self, parameters: list[Tensor], before_write: Callable[[], None], averages: bool
    ) -> None:
        super().__init__()
        #: Whether the script has computed something from them that does not commute with a mean.
        self.were_measured = False
        self._parameters = parameters
        self._before_write = weakref.WeakMethod(before_write)
        self._averages = averages
        self._gradients = [each.grad for each in parameters]
        self._were_overwritten = False
        self.observe(self._gradients)

    def end(self) -> None:
        super().end()
        self._gradients = []

    def check_replacements(self, after_pass: bool) -> None:
        """A pass makes new gradients too, where the old ones were cleared."""
        if not self.were_measured:
            return
        replaced = [
            parameter.grad
            for parameter, gradient in zip(self._parameters, self._gradients, strict=True)
            if gradient is not None and parameter.grad is not None
            if parameter.grad is not gradient
        ]
        if self._were_overwritten or any(
            not after_pass or is_observed_by(each, self) for each in replaced
        ):
            raise refusal("gradients were replaced by values that were computed from")

    def notice(self, use: Use) -> bool:
        # A hook acts on this rank's part on purpose.
        if torch._C._current_graph_task_id() != -1 or use.operation in _TESTS:
            return False
        is_linear = use.operation in _ADDITIONS or (
            use.operation in _LINEAR and (len(use.operands) == 1 or use.operation == "copy")
        )
        if use.targets and use.operation != "zero" and self._notice_write(use):
            return False
        self.were_measured |= not is_linear and use.operation != "zero"
        # A view of a sparse gradient would not follow its reduction.
        return not use.targets and not use.operands[0].is_sparse

    def _notice_write(self, use: Use) -> bool:
        """Returns whether it is one to a gradient."""
        with unobserved():
            written = set(map(memory_of, use.targets))
            gradients = {memory_of(each.grad) for each in self._parameters if each.grad is not None}
        if written.isdisjoint(gradients):
            if not written.isdisjoint(map(memory_of, self._parameters)):
                raise refusal("a parameter was to be changed by")
            return False
        can_wait = self._averages and use.operation in _ADDITIONS
        if use.operation == "copy":
            self._were_overwritten = True
        elif not can_wait and (before_write := self._before_write()):
            before_write()
        return True


class _ClearedGradients(Observer):
    """What a script keeps of unreduced gradients once they are cleared. Nothing will reduce it."""

    def notice(self, use: Use) -> bool:
        raise UsageError(
            "a sharded optimizer's gradient was kept after its parameter had lost it, as in "
            "zero_grad(), so it is this rank's own and not the reduced one; keep `.grad.clone()` "
            "instead, taken before the step"
        )


_CLEARED = _ClearedGradients()


class _DeferredGradients(Observer):
    """Knows every tensor with values that a plain optimizer would have reduced."""

    _parameters: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        #: The memories that have been filled with a number since.
        self._zeroed: set[int] = set()

    def inherit(self, result: Tensor) -> None:
        self.observe([result])

    def _memories_in_use(self) -> set[int]:
        gradients = (each.grad for each in self._parameters)
        with unobserved():
            return {memory_of(each) for each in gradients if each is not None}

    def end(self) -> None:
        current = {id(each.grad) for each in self._parameters}
        lost = [each for each in self._tensors if id(each) not in current]
        if lost and (spared := self._memories_in_use() | self._zeroed):
            with unobserved():
                lost = [each for each in lost if memory_of(each) not in spared]
        for tensor in lost:
            if is_observed_by(tensor, self):
                attach(tensor, _CLEARED)
        super().end()


class DueGradients(LocalGradients, _DeferredGradients):
    """For gradients that would have been reduced by now, if their optimizer were not sharded."""

    def notice(self, use: Use) -> bool:
        if torch._C._current_graph_task_id() != -1 or use.operation == "zero":
            return False
        # A view of a sparse gradient would not follow its reduction.
        if use.operation in _ALIASING and not use.targets and not use.operands[0].is_sparse:
            return True
        with unobserved():
            memories = set(map(memory_of, use.operands))
        if not memories <= self._memories_in_use():
            return _CLEARED.notice(use)
        if before_use := self._before_write():
            before_use()
        return False


class SpentGradients(_DeferredGradients):
    """Keeps a script from taking this rank's own gradients for the reduced ones, after a step."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self._parameters = parameters
        self.observe([each.grad for each in parameters])

    def notice(self, use: Use) -> bool:
        with unobserved():
            memories = set(map(memory_of, use.operands))
        if use.operation in ("zero", "fill"):
            self._zeroed |= memories
        if torch._C._current_graph_task_id() != -1 or self._zeroed >= memories:
            return False
        stays_observed = set(map(id, use.targets)) <= set(map(id, use.operands))
        if use.operation in _AFTER_THE_STEP and stays_observed:
            return not use.targets
        raise UsageError(
            "after the step of a sharded optimizer, a gradient is this rank's own and not the "
            "reduced one; read it before the step"
        )

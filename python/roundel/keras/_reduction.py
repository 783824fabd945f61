"""Puts the reduction of gradients in front of an optimizer's update."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from roundel._core.gradient_plan import check_passes
from roundel.basics import Sum
from roundel.errors import UsageError
from roundel.keras import _compat
from roundel.keras._accumulator import Accumulator
from roundel.keras._already_summed import SumGuard, unwatched
from roundel.keras._backend import backend, dialect
from roundel.keras._version import BACKEND, keras

_ATTRIBUTE = "_roundel_reduction"
_HAS_STATELESS_APPLY = BACKEND != "tensorflow"


def unscaled(optimizer: Any) -> Any:
    """The optimizer inside a loss scaler, or else the optimizer itself."""
    return optimizer.inner_optimizer if isinstance(optimizer, dialect.LOSS_SCALERS) else optimizer


@functools.cache
def _as_method(replacement: Callable[..., Any]) -> Any:
    def method(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        reduction = vars(optimizer)[_ATTRIBUTE]
        if reduction.is_applying:
            return getattr(type(optimizer), replacement.__name__)(optimizer, *args, **kwargs)
        return replacement(reduction, optimizer, *args, **kwargs)

    return backend.untraced(method)


def _register_local_var(optimizer: Any, var: Any) -> None:
    """Keeps the gradient of `var` on this rank."""
    vars(optimizer)[_ATTRIBUTE].reducer.add_local_source(var)


class Reduction:
    """Attached to optimizer objects, and not to a subclass, so that they keep their state and
    their class, and are saved as the plain optimizers they are.

    A loss scaler and the optimizer inside it share one, and the outermost reduces. The scaler then
    sees the same gradients on every rank, so all skip the same steps.
    """

    def __init__(self, reducer: backend.Reducer, passes_per_step: int, average_passes: bool):
        check_passes(passes_per_step)
        self.reducer = reducer
        reducer.passes_per_step = passes_per_step
        self._passes = passes_per_step, average_passes
        self.accumulator = Accumulator(*self._passes) if passes_per_step > 1 else None
        self._sum_guard = SumGuard(reducer) if reducer.op == Sum else None
        #: Keras' own code is at work on reduced gradients, and may call other replaced methods.
        self.is_applying = False
        self._left_to_apply = False

    def __deepcopy__(self, memo: Any) -> "Reduction":
        return Reduction(self.reducer, *self._passes)

    @staticmethod
    def of(candidate: Any) -> "Reduction | None":
        is_optimizer = isinstance(candidate, dialect.OPTIMIZERS)
        return vars(candidate).get(_ATTRIBUTE) if is_optimizer else None

    def attach(self, optimizer: Any) -> None:
        _compat.TRAINING.require()
        inner = unscaled(optimizer)
        if self.accumulator and getattr(inner, "gradient_accumulation_steps", None):
            raise UsageError(
                "use backward_passes_per_step or the optimizer's gradient_accumulation_steps, "
                "not both"
            )
        if inner is not optimizer:
            self.attach(inner)
        previous = Reduction.of(optimizer)
        if previous is self:
            return
        if _HAS_STATELESS_APPLY and previous and previous.accumulator:
            previous.accumulator.remove_from(optimizer)
        if _HAS_STATELESS_APPLY and self.accumulator:
            self.accumulator.keep_out_of_files(optimizer, inner)
            if inner is optimizer:
                self.accumulator.add_to(optimizer)

        own = vars(optimizer)
        own[_ATTRIBUTE] = self
        own["register_local_var"] = types.MethodType(_register_local_var, optimizer)
        for replacement in dialect.METHODS:
            if hasattr(type(optimizer), replacement.__name__):
                own[replacement.__name__] = types.MethodType(_as_method(replacement), optimizer)

    @contextlib.contextmanager
    def leaving_it_to_apply(self) -> Iterator[None]:
        """Within this, `on_computed` leaves gradients as they are."""
        before, self._left_to_apply = self._left_to_apply, True
        try:
            yield
        finally:
            self._left_to_apply = before

    def on_computed(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """For the methods of Keras 2 that hand gradients to the user, who expects them reduced."""
        if self._left_to_apply or self.accumulator:
            return list(gradients)
        return self.reducer.reduce(gradients, variables)

    def step(
        self,
        optimizer: Any,
        gradients: Sequence[Any],
        variables: list[Any],
        apply: Callable[[list[Any]], Any],
    ) -> Any:
        """Calls `apply` with the reduced gradients, if an update is due."""
        _check_counts(gradients, variables)
        accumulator = self.accumulator
        as_given, gradients = gradients, self._ready_to_sum(gradients, variables)
        values = [each.value for each in variables] if _HAS_STATELESS_APPLY else variables
        if accumulator is None:
            return self._update(optimizer, gradients, as_given, variables, values, apply)

        def update() -> None:
            self._update(optimizer, accumulator.take(variables), as_given, variables, values, apply)

        with backend.outside_trace():
            dialect.build(optimizer, variables)
        backend.cond(accumulator.add(gradients, variables), update, lambda: None)
        return optimizer.iterations

    def stateless_step(
        self,
        optimizer: Any,
        state: Sequence[Any],
        gradients: Sequence[Any],
        weights: Sequence[Any],
        apply: Callable[[Sequence[Any], list[Any]], Any],
    ) -> Any:
        """`step` as a pure function, which returns the new weights and the optimizer's state."""
        variables = list(optimizer._trainable_variables)
        _check_counts(gradients, variables)
        accumulator = self.accumulator
        gradients = self._ready_to_sum(gradients, variables)

        def update(state: Sequence[Any], sums: Sequence[Any]) -> Any:
            apply_to_state = functools.partial(apply, state)
            return self._update(optimizer, sums, sums, variables, weights, apply_to_state)

        def run(state: Sequence[Any], function: Callable[[], Any]) -> tuple[list[Any], Any]:
            with keras.StatelessScope(list(zip(optimizer.variables, state, strict=True))) as scope:
                result = function()
            return [scope.get_current_value(each) for each in optimizer.variables], result

        if accumulator is None:
            return update(state, gradients)
        state, is_due = run(state, lambda: accumulator.add(gradients, variables))
        return backend.cond(
            is_due,
            lambda: _as_lists(update(*run(state, lambda: accumulator.take(variables)))),
            lambda: (list(weights), state),
        )

    def _ready_to_sum(self, gradients: Sequence[Any], variables: list[Any]) -> Sequence[Any]:
        return self._sum_guard.adjust(gradients, variables) if self._sum_guard else gradients

    def _update(
        self,
        optimizer: Any,
        gradients: Sequence[Any],
        as_given: Sequence[Any],
        variables: list[Any],
        values: Sequence[Any],
        apply: Callable[[list[Any]], Any],
    ) -> Any:
        with unwatched:
            reduced = self.reducer.reduce_for_update(gradients, variables, as_given, values)
            if isinstance(optimizer, dialect.LOSS_SCALERS):
                reduced = self.reducer.spread_overflow(reduced, variables)
        self.is_applying = True
        try:
            return apply(reduced)
        finally:
            self.is_applying = False


def _as_lists(pair: Any) -> tuple[list[Any], list[Any]]:
    return list(pair[0]), list(pair[1])


def _check_counts(gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    if len(gradients) != len(variables):
        raise UsageError(f"got {len(gradients)} gradients for {len(variables)} variables")


def optimizers_of(model: Any) -> list[Any]:
    """The compiled optimizer and any others that the model holds, as a GAN does."""
    found = {}
    for name, value in sorted(vars(model).items()):
        is_own_list = isinstance(value, list | tuple) and not name.startswith("_")
        for each in value if is_own_list else [value]:
            if isinstance(each, dialect.OPTIMIZERS):
                found[id(each)] = each
    return list(found.values())


def reductions_of(model: Any) -> list[Reduction]:
    return list(filter(None, map(Reduction.of, optimizers_of(model))))

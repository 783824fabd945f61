"""Puts the reduction of gradients in front of an optimizer's `apply`."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import keras

from roundel.basics import rank
from roundel.errors import UsageError
from roundel.keras._backend import GradientReducer, no_autograph, outside_trace

_ATTRIBUTE = "_roundel_reduction"


class _Accumulator:
    """Sums this rank's gradients between updates.

    The sums are not the optimizer's variables, so that what is saved loads in plain Keras.
    """

    def __init__(self) -> None:
        with outside_trace():
            self.passes = keras.Variable(0, dtype="int32", trainable=False)
        self._sums: dict[int, keras.Variable] = {}

    def add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is None:
                continue
            if id(variable) not in self._sums:
                with outside_trace():
                    zeros = keras.ops.zeros(variable.shape, variable.dtype)
                    self._sums[id(variable)] = keras.Variable(zeros, trainable=False)
            self._sums[id(variable)].assign_add(keras.ops.convert_to_tensor(gradient, sparse=False))
        self.passes.assign_add(1)

    def take(self, variables: Sequence[Any], divisor: int) -> list[Any]:
        sums = [self._sums.get(id(variable)) for variable in variables]
        gradients = [None if total is None else total / divisor for total in sums]
        for total in sums:
            if total is not None:
                total.assign(keras.ops.zeros_like(total))
        self.passes.assign(0)
        return gradients


class Reduction:
    """Attached to optimizer objects, and not to a subclass, so that they keep their state and
    their class, and are saved as the plain optimizers they are.

    A loss scaler and the optimizer inside it share one, and the outermost reduces. The scaler then
    sees the same gradients on every rank, so all skip the same steps.
    """

    def __init__(self, reducer: GradientReducer, passes_per_step: int, average_passes: bool):
        if not isinstance(passes_per_step, int) or passes_per_step < 1:
            raise UsageError(
                f"backward_passes_per_step must be a positive integer, not {passes_per_step!r}"
            )
        self.reducer = reducer
        self._passes_per_step = passes_per_step
        self._divisor = passes_per_step if average_passes else 1
        self._accumulator = _Accumulator() if passes_per_step > 1 else None
        self._already_reduced = False

    @staticmethod
    def of(candidate: Any) -> "Reduction | None":
        is_optimizer = isinstance(candidate, keras.optimizers.Optimizer)
        return vars(candidate).get(_ATTRIBUTE) if is_optimizer else None

    def attach(self, optimizer: keras.optimizers.Optimizer) -> None:
        if self._accumulator is not None and optimizer.gradient_accumulation_steps:
            raise UsageError(
                "use backward_passes_per_step or the optimizer's gradient_accumulation_steps, "
                "not both"
            )
        _install_hooks()
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            self.attach(optimizer.inner_optimizer)

        @no_autograph
        def apply(grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
            self._apply(optimizer, grads, trainable_variables)

        vars(optimizer).update(
            {_ATTRIBUTE: self, "apply": apply, "register_local_var": self.reducer.add_local_source}
        )

    def _apply(self, optimizer: Any, grads: Sequence[Any], given: Sequence[Any] | None) -> None:
        # Without variables Keras' own `apply` has either nothing to do or an error to raise.
        if self._already_reduced or len(grads) == 0 or (given is None and not optimizer.built):
            type(optimizer).apply(optimizer, grads, given)
            return
        variables = list(optimizer._trainable_variables if given is None else given)
        if len(grads) != len(variables):
            raise UsageError(f"got {len(grads)} gradients for {len(variables)} variables")
        accumulator = self._accumulator
        if accumulator is None:
            self._update(optimizer, grads, variables)
            return

        def update() -> None:
            self._update(optimizer, accumulator.take(variables, self._divisor), variables)

        def count_only() -> None:
            optimizer.iterations.assign_add(1)

        if not optimizer.built:
            with outside_trace(), keras.name_scope(optimizer.name):
                optimizer.build(variables)
        accumulator.add(grads, variables)
        keras.ops.cond(accumulator.passes >= self._passes_per_step, update, count_only)

    def _update(self, optimizer: Any, grads: Sequence[Any], variables: list[Any]) -> None:
        grads = self.reducer.reduce(grads, variables)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            grads = self.reducer.spread_overflow(grads, variables)
        self._already_reduced = True
        try:
            type(optimizer).apply(optimizer, grads, variables)
        finally:
            self._already_reduced = False


def optimizers_of(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    """The compiled optimizer and any others that the model holds, as a GAN does."""
    found = {
        id(value): value
        for _, value in sorted(vars(model).items())
        if isinstance(value, keras.optimizers.Optimizer)
    }
    return list(found.values())


@functools.cache
def _install_hooks() -> None:
    """Keras tells an optimizer neither that it is being wrapped nor which model it trains, so two
    of its methods are extended. Objects with no distributed optimizer are not affected."""
    init_scaler = keras.optimizers.LossScaleOptimizer.__init__
    make_train_function = keras.Model.make_train_function

    @functools.wraps(init_scaler)
    def init_and_share_reduction(scaler: Any, *args: Any, **kwargs: Any) -> None:
        init_scaler(scaler, *args, **kwargs)
        if reduction := Reduction.of(scaler.inner_optimizer):
            reduction.attach(scaler)

    @functools.wraps(make_train_function)
    def make_reducing_train_function(model: Any, force: bool = False) -> Any:
        reductions = tuple(filter(None, map(Reduction.of, optimizers_of(model))))
        # A function that was traced before the optimizer was wrapped would not reduce.
        if reductions != vars(model).get(_ATTRIBUTE, ()):
            vars(model)[_ATTRIBUTE] = reductions
            force = True
        if any(each.reducer.member_count() > 1 for each in reductions) and model.jit_compile:
            if rank() == 0:
                message = "roundel: XLA cannot compile collectives; training with jit_compile=False"
                print(message, file=sys.stderr)
            model.jit_compile = False
            force = True
        return make_train_function(model, force)

    keras.optimizers.LossScaleOptimizer.__init__ = init_and_share_reduction
    keras.Model.make_train_function = make_reducing_train_function

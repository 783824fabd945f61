"""Keras tells an optimizer neither that it is being wrapped nor which model it trains, so three of
its methods are extended. Objects with no distributed optimizer are not affected."""

import functools
import sys
from typing import Any

from roundel.basics import rank
from roundel.keras._backend import backend, dialect
from roundel.keras._lockstep import in_lockstep
from roundel.keras._reduction import Reduction, optimizers_of, reductions_of, unscaled
from roundel.keras._version import keras

_TRACED_WITH = "_roundel_traced_with"


def _share_reduction(optimizer: Any) -> None:
    if reduction := Reduction.of(unscaled(optimizer)):
        reduction.attach(optimizer)


def _extend_loss_scaler(scaler_class: Any) -> None:
    init = scaler_class.__init__

    @functools.wraps(init)
    def init_and_share_reduction(scaler: Any, *args: Any, **kwargs: Any) -> None:
        init(scaler, *args, **kwargs)
        _share_reduction(scaler)

    scaler_class.__init__ = init_and_share_reduction


def _extend_model() -> None:
    make_train_function = keras.Model.make_train_function

    @functools.wraps(make_train_function)
    def make_reducing_train_function(model: Any, force: bool = False) -> Any:
        for optimizer in optimizers_of(model):
            _share_reduction(optimizer)
        reductions = tuple(reductions_of(model))
        # A function that was traced before the optimizer was wrapped would not reduce.
        if reductions != vars(model).get(_TRACED_WITH, ()):
            vars(model)[_TRACED_WITH] = reductions
            model.train_function = None
        communicates = any(each.reducer.member_count() > 1 for each in reductions)
        if communicates and model.jit_compile and not backend.can_compile():
            if rank() == 0:
                print(
                    "roundel: this TensorFlow's XLA cannot compile collectives; "
                    "training with jit_compile=False",
                    file=sys.stderr,
                )
            model.jit_compile = False
            force = True
        before = model.train_function
        made = make_train_function(model, force)
        own = Reduction.of(getattr(model, "optimizer", None))
        if own and model.train_function is not before:
            own.reducer.prepare_to_train(model, accumulates=own.accumulator is not None)
        return made

    keras.Model.make_train_function = make_reducing_train_function


def _extend_callback_list() -> None:
    init = keras.callbacks.CallbackList.__init__

    @functools.wraps(init)
    def init_in_lockstep(
        self: Any,
        callbacks: Any = None,
        add_history: bool = False,
        add_progbar: bool = False,
        model: Any = None,
        **params: Any,
    ) -> None:
        if model is not None and reductions_of(model):
            callbacks = in_lockstep(callbacks)
        init(self, callbacks, add_history, add_progbar, model, **params)

    keras.callbacks.CallbackList.__init__ = init_in_lockstep


@functools.cache
def install_hooks() -> None:
    for scaler_class in dialect.LOSS_SCALERS:
        _extend_loss_scaler(scaler_class)
    _extend_model()
    _extend_callback_list()

"""Keras tells an optimizer neither that it is being wrapped nor which model it trains, so some of
its methods are extended. A model with no distributed optimizer and none of our callbacks trains as
it would without them."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from roundel.basics import rank
from roundel.keras import _compat
from roundel.keras._backend import backend, dialect
from roundel.keras._checkpoint_parts import load_own_part
from roundel.keras._fit import concerns_us, fit_in_graph, fit_together
from roundel.keras._input_layers import exempt_layers_of, note_calls_of_input_layers
from roundel.keras._reduction import Reduction, optimizers_of, reductions_of, unscaled
from roundel.keras._replicas import has_own_train_step, layers_of
from roundel.keras._version import IS_KERAS_3, keras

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


def _choose_ranks_of_statistics(model: Any) -> None:
    """Those with which gradients are shared. Keras has synchronized layers on TensorFlow only."""
    layers = [each for each in layers_of(model) if getattr(each, "synchronized", False)]
    sets = [each.reducer.process_set for each in reductions_of(model)]
    if layers and (sets or not has_own_train_step(model)):  # That may have a distributed tape.
        from roundel.tensorflow.sync_batch_norm import process_sets

        process_sets.update(dict.fromkeys(layers, sets[0] if sets else None))


def _extend_make_train_function() -> None:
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
        _choose_ranks_of_statistics(model)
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


def _extend_fit(model_class: Any, extension: Callable[..., Any]) -> None:
    fit = model_class.fit
    signature = inspect.signature(fit)

    @functools.wraps(fit)
    def fit_as_one_run(model: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:])
        exempt_layers_of(model)
        if not concerns_us(model, arguments["callbacks"]):
            return fit(model, *args, **kwargs)
        return extension(model, fit, arguments.pop("kwargs", {}) | arguments)

    model_class.fit = fit_as_one_run


def _extend_load_weights() -> None:
    load_weights = keras.Model.load_weights

    @functools.wraps(load_weights)
    def load_own_weights(model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        def load(path: Any) -> tuple[Any, Any]:
            return model, load_weights(model, path, *args, **kwargs)

        return load_own_part(filepath, load)

    keras.Model.load_weights = load_own_weights


def install_hooks() -> None:
    for scaler_class in dialect.LOSS_SCALERS:
        _extend_loss_scaler(scaler_class)
    _extend_make_train_function()
    _extend_fit(keras.Model, fit_together)
    if not IS_KERAS_3:
        graphs = _compat.TRAINING.get(_compat.GRAPH_TRAINING)
        _extend_fit(graphs.Model, fit_in_graph)
    _extend_load_weights()
    note_calls_of_input_layers()

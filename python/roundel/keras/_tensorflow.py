"""Keras' TensorFlow back end."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

import roundel
from roundel.basics import ProcessSet
from roundel.errors import UsageError
from roundel.keras._tensorflow_reducer import Reducer
from roundel.keras._version import IS_KERAS_3, keras
from roundel.tensorflow import _api as collectives
from roundel.tensorflow._ops import no_autograph
from roundel.tensorflow.reducer import receipt_on

__all__ = ["Reducer", "collectives"]

#: A context in which variables are made and ops run at once, even while a step is being traced.
outside_trace = tf.init_scope
untraced = no_autograph
can_compile = collectives.xla_supported
is_eager = tf.executing_eagerly
dense = tf.convert_to_tensor
zeros_like = tf.zeros_like
cond = tf.cond
all_true = tf.reduce_all
cast = tf.cast
join = roundel.join


def _in_tf1_graph() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def current_trace() -> object:
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while getattr(getattr(graph, "outer_graph", None), "building_function", False):
        graph = graph.outer_graph
    return graph


def update_variables(model: Any) -> None:
    """They are always up to date."""


def read_metric_variable(model: Any, variable: Any) -> Any:
    return variable


def is_kept_apart(variable: Any, process_set: ProcessSet) -> bool:
    """Whether a distributed tape has trained it on this rank alone, or with other ranks."""
    receipt = receipt_on(variable)
    return receipt is not None and (
        receipt.reducer.process_set.ranks != process_set.ranks
        or receipt.reducer.which_are_local([variable])[0]
    )


def is_taken_as_reduced(gradient: Any, variable: Any) -> bool | None:
    """Whether it is a distributed tape's very result, or None if no such tape knows the variable.
    The reducer averages any other gradient of a variable that one knows."""
    receipt = receipt_on(variable)
    return None if receipt is None else receipt.gradient() is gradient


def shape_of(tensor: Any) -> tuple[int, ...]:
    if isinstance(tensor, tf.IndexedSlices):
        known = tf.get_static_value(tensor.dense_shape) if tensor.dense_shape is not None else None
        return () if known is None else tuple(known.tolist())
    shape = tf.TensorShape(getattr(tensor, "shape", ()))
    return tuple(shape.as_list()) if shape.rank else ()


def scaled(gradient: Any, factor: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(factor, gradient.dtype)


def new_zeros(shape: Any, dtype: Any) -> tf.Variable:
    if _in_tf1_graph():
        raise UsageError("backward_passes_per_step needs eager execution to be enabled")
    with tf.init_scope():
        return tf.Variable(tf.zeros(shape, dtype), trainable=False, name="accumulated")


def _evaluate(result: Any) -> Any:
    return keras.backend.get_value(result) if _in_tf1_graph() else result


def on_value(collective: str, value: Any, **arguments: Any) -> Any:
    """In a TF1 graph the result is an array."""
    return _evaluate(getattr(collectives, collective)(value, **arguments))


def before_first_step(
    model: Any,
    build: Callable[[], None],
    variables: Callable[[], list[Any]],
    action: Callable[[], None],
) -> None:
    """Runs `action` once the model and its optimizers have their `variables`, and before the next
    training step computes anything. This back end makes them only when it meets the first batch.

    `build` builds the optimizer of a built model.
    """
    if _in_tf1_graph():
        action()
    elif model.run_eagerly or tf.config.functions_run_eagerly():
        _before_first_eager_step(model, build, variables, action)
    elif IS_KERAS_3:
        _after_tracing_train_step(model, action)
    else:
        _after_tracing_train_function(model, action)


def _replace_train_step(model: Any, step: Callable[[Any], Any]) -> Callable[[], None]:
    """Returns the function that undoes it."""
    own_step = vars(model).get("train_step")
    vars(model)["train_step"] = step

    def restore() -> None:
        del vars(model)["train_step"]
        if own_step is not None:
            vars(model)["train_step"] = own_step

    return restore


def _after_tracing_train_function(model: Any, action: Callable[[], None]) -> None:
    train_function = model.train_function

    def first_step(iterator: Any) -> Any:
        model.train_function = train_function
        if hasattr(train_function, "get_concrete_function"):  # A subclass may make its own.
            train_function.get_concrete_function(iterator)
        action()
        return train_function(iterator)

    model.train_function = first_step


def _after_tracing_train_step(model: Any, action: Callable[[], None]) -> None:
    train_step = model.train_step
    pending = True
    may_wait = True

    @no_autograph
    def step(data: Any) -> Any:
        nonlocal pending, may_wait
        if not pending:
            return train_step(data)
        # Tracing runs nothing. If it makes variables, they have no values yet: tf.function then
        # initialises them, and traces once more before it runs the step.
        with _recording_new_variables() as made:
            logs = train_step(data)
        pending, may_wait = may_wait and bool(made), False
        if not pending:
            with tf.init_scope():
                action()
        return logs

    restore = _replace_train_step(model, step)
    try:
        model.make_train_function(force=True)
    finally:
        restore()


@contextlib.contextmanager
def _recording_new_variables() -> Iterator[list[tf.Variable]]:
    made = []

    def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        made.append(next_creator(**arguments))
        return made[-1]

    with tf.variable_creator_scope(create):
        yield made


def _before_first_eager_step(
    model: Any,
    build: Callable[[], None],
    variables: Callable[[], list[Any]],
    action: Callable[[], None],
) -> None:
    train_step = model.train_step

    def first_step(data: Any) -> Any:
        restore()
        model.make_train_function(force=True)
        if not model.built or not all(layer.built for layer in model.layers):
            with contextlib.suppress(NotImplementedError):  # It may have a train_step and no call.
                model(keras.utils.unpack_x_y_sample_weight(data)[0])
        if model.built:
            build()
        action()

        known = len(variables())
        logs = train_step(data)
        if collectives.allreduce(len(variables()) - known, op=collectives.Max) > 0:
            action()  # The step made variables that nothing else could.
        return logs

    # With several steps an execution, the function that is running goes on calling this one.
    steps = iter([first_step])
    restore = _replace_train_step(model, lambda data: next(steps, train_step)(data))
    model.make_train_function(force=True)

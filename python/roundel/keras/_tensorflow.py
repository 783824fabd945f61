"""Keras' TensorFlow back end."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

import roundel
from roundel import tensorflow as collectives
from roundel.errors import UsageError
from roundel.keras._tensorflow_reducer import Reducer
from roundel.keras._version import IS_KERAS_3, keras
from roundel.tensorflow._ops import no_autograph

__all__ = ["Reducer", "collectives"]

#: A context in which variables are made and ops run at once, even while a step is being traced.
outside_trace = tf.init_scope
untraced = no_autograph
can_compile = collectives.xla_supported
is_eager = tf.executing_eagerly
dense = tf.convert_to_tensor
zeros_like = tf.zeros_like
cond = tf.cond
join = roundel.join


def _in_tf1_graph() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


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

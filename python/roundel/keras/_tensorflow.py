"""Keras' TensorFlow back end."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from roundel import tensorflow as collectives
from roundel.tensorflow._ops import no_autograph
from roundel.tensorflow.compression import Compression
from roundel.tensorflow.reducer import GradientReducer, Groups, resolve_groups

__all__ = [
    "Compression",
    "GradientReducer",
    "Groups",
    "before_first_step",
    "collectives",
    "no_autograph",
    "outside_trace",
    "resolve_groups",
]

#: A context in which variables are made and ops run at once, even while a step is being traced.
outside_trace = tf.init_scope


def before_first_step(
    model: keras.Model, variables: Callable[[], list[Any]], action: Callable[[], None]
) -> None:
    """Runs `action` once the model and its optimizers have their `variables`, and before the next
    training step computes anything. This back end makes them only when it meets the first batch.
    """
    train_step = model.train_step
    pending = True
    may_wait = True

    @no_autograph
    def step(data: Any) -> Any:
        nonlocal pending, may_wait
        if not pending:
            return train_step(data)
        if tf.executing_eagerly():
            pending = False
            return _first_eager_step(model, train_step, data, variables, action)

        # Tracing runs nothing. If it makes variables, they have no values yet: tf.function then
        # initialises them, and traces once more before it runs the step.
        with _recording_new_variables() as made:
            logs = train_step(data)
        pending, may_wait = may_wait and bool(made), False
        if not pending:
            with tf.init_scope():
                action()
        return logs

    own_step = vars(model).get("train_step")
    vars(model)["train_step"] = step
    try:
        model.make_train_function(force=True)
    finally:
        del vars(model)["train_step"]
        if own_step is not None:
            vars(model)["train_step"] = own_step


@contextlib.contextmanager
def _recording_new_variables() -> Iterator[list[tf.Variable]]:
    made = []

    def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        made.append(next_creator(**arguments))
        return made[-1]

    with tf.variable_creator_scope(create):
        yield made


def _first_eager_step(
    model: keras.Model,
    train_step: Callable[[Any], Any],
    data: Any,
    variables: Callable[[], list[Any]],
    action: Callable[[], None],
) -> Any:
    if not model.built or not all(layer.built for layer in model.layers):
        with contextlib.suppress(NotImplementedError):  # It may have a train_step and no call.
            model(keras.utils.unpack_x_y_sample_weight(data)[0])
    if model.optimizer is not None and not model.optimizer.built and model.built:
        model.optimizer.build(model.trainable_variables)
    action()

    known = len(variables())
    logs = train_step(data)
    if collectives.allreduce(len(variables()) - known, op=collectives.Max) > 0:
        action()  # The step made variables that nothing else could.
    return logs

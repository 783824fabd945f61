"""Batch normalization over the batches of all ranks, for Keras 3 and Keras 2."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.basics import ProcessSet, Sum, global_process_set, is_initialized
from roundel.errors import UsageError
from roundel.tensorflow import _compat
from roundel.tensorflow._ops import no_autograph
from roundel.tensorflow.collectives import allreduce

#: The synchronized layers whose ranks are not the whole job. None stands for this rank alone.
process_sets: "weakref.WeakKeyDictionary[Any, ProcessSet | None]" = weakref.WeakKeyDictionary()


@no_autograph
def _joined_moments(
    inputs: tf.Tensor, axes: Sequence[int], keep_axes: bool, mask: Any, process_set: ProcessSet
) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and variance of the ranks' inputs taken together, by one allreduce."""
    axes = list(axes)

    def total(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(x, axes, keepdims=True)

    def wide(x: tf.Tensor) -> tf.Tensor:
        return tf.cast(x, tf.float64)

    if mask is None:
        count = wide(tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)))
        values = inputs
    else:
        kept = tf.cast(mask, tf.bool)[..., None]
        count = total(wide(kept) * tf.ones_like(inputs, tf.float64))
        values = tf.where(kept, inputs, tf.zeros((), inputs.dtype))

    # The variance is a difference of squares, which cancels when the mean is large. So the sums
    # over the batch are taken about a centre, and moved to the origin in float64.
    centre = tf.stop_gradient(total(values) / tf.cast(tf.maximum(count, 1.0), inputs.dtype))
    deviations = inputs - centre
    if mask is not None:
        deviations = tf.where(kept, deviations, tf.zeros((), inputs.dtype))
    first, second, centre = (
        wide(total(deviations)),
        wide(total(tf.square(deviations))),
        wide(centre),
    )
    local = [
        count * tf.ones_like(centre),
        first + count * centre,
        second + centre * (2 * first + count * centre),
    ]
    sums = allreduce(tf.stack(local), op=Sum, process_set=process_set)
    count, first, second = tf.unstack(sums, 3)

    count = tf.maximum(count, 1.0)
    mean = first / count
    variance = tf.maximum(second / count - tf.square(mean), 0.0)
    if not keep_axes:
        mean, variance = tf.squeeze(mean, axes), tf.squeeze(variance, axes)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


@no_autograph
def _moments_of(layer: Any, process_set: ProcessSet, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of the layer's `_moments`."""

    def for_keras_3(mask: Any) -> Any:
        return _joined_moments(inputs, layer._reduction_axes, False, mask, process_set)

    def for_keras_2(reduction_axes: Sequence[int], keep_dims: bool, mask: Any = None) -> Any:
        return _joined_moments(inputs, reduction_axes, keep_dims, mask, process_set)

    moments: Any = for_keras_3 if hasattr(layer, "_reduction_axes") else for_keras_2
    return moments(*args, **kwargs)


@tf.keras.utils.register_keras_serializable(package="roundel")
class SyncBatchNormalization(tf.keras.layers.BatchNormalization):  # type: ignore[misc]
    """`BatchNormalization` whose training statistics are those of all ranks' batches joined.

    The batches may differ in size. Inference does not communicate.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        _compat.SYNC_BATCH_NORM.require()
        if fused or fused is None:
            raise UsageError(f"SyncBatchNormalization cannot be fused, but got fused={fused}")
        super().__init__(**kwargs)
        self.fused = False  # Keras 2 would otherwise take a path that does not call _moments.

    def _moments(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return _moments_of(self, global_process_set, inputs, *args, **kwargs)


def _extend_batch_normalization() -> None:
    """Keras' own `synchronized=True` knows only `tf.distribute`."""
    bases = tf.keras.layers.BatchNormalization.__mro__
    owner = next(each for each in bases if "_moments" in vars(each))
    own_moments = owner._moments

    @no_autograph
    @functools.wraps(own_moments)
    def moments(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(layer, "synchronized", False) and is_initialized():
            ranks = process_sets.get(layer, global_process_set)
            if ranks is not None and ranks.included() and ranks.size() != 1:
                return _moments_of(layer, ranks, *args, **kwargs)
        return own_moments(layer, *args, **kwargs)

    owner._moments = moments


def _refuse_synchronized_layers() -> None:
    """They would normalize each rank's batch by itself."""
    build = tf.keras.layers.BatchNormalization.build

    @functools.wraps(build)
    def build_unless_synchronized(layer: Any, input_shape: Any) -> None:
        if layer.synchronized:
            _compat.SYNC_BATCH_NORM.require()
        build(layer, input_shape)

    tf.keras.layers.BatchNormalization.build = build_unless_synchronized


if _compat.SYNC_BATCH_NORM.missing:
    _refuse_synchronized_layers()
else:
    _extend_batch_normalization()

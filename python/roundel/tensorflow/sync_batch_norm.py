"""Batch normalization over the batches of all ranks, for Keras 3 and Keras 2."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.basics import Sum
from roundel.errors import UsageError
from roundel.tensorflow._ops import no_autograph
from roundel.tensorflow.collectives import allreduce


@no_autograph
def _joined_moments(
    inputs: tf.Tensor, axes: Sequence[int], keep_axes: bool, mask: Any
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
    count, first, second = tf.unstack(allreduce(tf.stack(local), op=Sum), 3)

    count = tf.maximum(count, 1.0)
    mean = first / count
    variance = tf.maximum(second / count - tf.square(mean), 0.0)
    if not keep_axes:
        mean, variance = tf.squeeze(mean, axes), tf.squeeze(variance, axes)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


@tf.keras.utils.register_keras_serializable(package="roundel")
class SyncBatchNormalization(tf.keras.layers.BatchNormalization):  # type: ignore[misc]
    """`BatchNormalization` whose training statistics are those of all ranks' batches joined.

    The batches may differ in size. Inference does not communicate.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused or fused is None:
            raise UsageError(f"SyncBatchNormalization cannot be fused, but got fused={fused}")
        super().__init__(**kwargs)
        self.fused = False  # Keras 2 would otherwise take a path that does not call _moments.

    def _moments(self, inputs: Any, *args: Any, **kwargs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        if hasattr(self, "_reduction_axes"):
            return self._moments_for_keras_3(inputs, *args, **kwargs)
        return self._moments_for_keras_2(inputs, *args, **kwargs)

    def _moments_for_keras_3(self, inputs: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return _joined_moments(inputs, self._reduction_axes, False, mask)

    def _moments_for_keras_2(
        self, inputs: Any, reduction_axes: Sequence[int], keep_dims: bool, mask: Any = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return _joined_moments(inputs, reduction_axes, keep_dims, mask)

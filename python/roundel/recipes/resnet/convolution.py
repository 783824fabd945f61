"""A faster way to the same gradients on a CPU.

TensorFlow's CPU kernel for the gradient of a convolution's input is slow in the late stages, whose
kernels are large and whose images are small. At stride 1 this gradient is itself a convolution, and
the forward kernel computes that several times as fast there.
"""

import functools
from typing import Any

import keras
import tensorflow as tf


def _same_convolution(images: Any, kernel: Any) -> tuple[Any, Any]:
    """The kernel's sides must be odd."""

    def gradients(outer: Any) -> tuple[Any, Any]:
        turned = tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
        of_kernel = tf.compat.v1.nn.conv2d_backprop_filter(
            images, kernel.shape, outer, [1, 1, 1, 1], "SAME"
        )
        return tf.nn.conv2d(outer, turned, 1, "SAME"), of_kernel

    return tf.nn.conv2d(images, kernel, 1, "SAME"), gradients


def _convolve(strides: tuple[int, int], images: Any, kernel: Any) -> Any:
    if strides != (1, 1):  # Only with a 1x1 kernel, which never sees the pixels between.
        images = images[:, :: strides[0], :: strides[1]]
    # A custom gradient must be given the variable's value, and not the variable.
    value = tf.identity(keras.ops.convert_to_tensor(kernel))
    return tf.custom_gradient(_same_convolution)(images, value)


def speed_up_convolutions(layers: list[Any]) -> None:
    for layer in layers:
        if isinstance(layer, keras.layers.Conv2D):
            keeps_size = (layer.kernel_size, layer.strides, layer.padding) == (
                (3, 3),
                (1, 1),
                "same",
            )
            if keeps_size or layer.kernel_size == (1, 1):
                layer.convolution_op = functools.partial(_convolve, layer.strides)

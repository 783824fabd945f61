"""The shapes of ResNet-50's trainable tensors, in PyTorch's layout."""

from __future__ import annotations


def gradient_shapes() -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = []

    def convolution_and_batch_norm(inputs: int, outputs: int, kernel: int) -> None:
        shapes.extend([(outputs, inputs, kernel, kernel), (outputs,), (outputs,)])

    channels = 64
    convolution_and_batch_norm(3, channels, 7)
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            convolution_and_batch_norm(channels, width, 1)
            convolution_and_batch_norm(width, width, 3)
            convolution_and_batch_norm(width, 4 * width, 1)
            if block == 0:  # The shortcut's projection.
                convolution_and_batch_norm(channels, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]

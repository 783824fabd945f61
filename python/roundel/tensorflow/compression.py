"""Compressors for TensorFlow tensors."""

from typing import Any, ClassVar

import tensorflow as tf

from roundel import basics


class Compressor:
    """The base of a compressor of your own, which runs around the reduction."""

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """Returns what to send, and whatever `decompress` needs to know."""
        raise NotImplementedError("a Compressor must define compress")

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        raise NotImplementedError("a Compressor must define decompress")


class _Cast(Compressor):
    """Collectives convert inside the reduction; these methods are for callers' own use."""

    dtype: ClassVar[tf.DType | None] = None

    @classmethod
    def compress(cls, tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType | None]:
        if cls.dtype is None or not tensor.dtype.is_floating:
            return tensor, None
        return tf.cast(tensor, cls.dtype), tensor.dtype

    @classmethod
    def decompress(cls, tensor: tf.Tensor, ctx: tf.DType | None) -> tf.Tensor:
        return tensor if ctx is None else tf.cast(tensor, ctx)


class NoneCompressor(_Cast):
    wire = basics.Compression.none.wire


class FP16Compressor(_Cast):
    wire = basics.Compression.fp16.wire
    dtype = tf.float16


class BF16Compressor(_Cast):
    wire = basics.Compression.bf16.wire
    dtype = tf.bfloat16


class Compression:
    """The form in which floating tensors travel during a reduction."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


_BUILT_IN = tuple(
    getattr(namespace, name)
    for namespace in (Compression, basics.Compression)
    for name in ("none", "fp16", "bf16")
)


def wire_format(compression: Any) -> int | None:
    """The engine's code for a built-in compressor, or None for one of the user's own."""
    if compression in _BUILT_IN:
        return int(compression.wire)
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be Compression.none, .fp16 or .bf16, or have compress and "
            f"decompress methods; got {compression!r}"
        )
    return None

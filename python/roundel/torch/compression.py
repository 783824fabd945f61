"""The forms in which floating-point values may travel."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from roundel import options
from roundel.errors import UsageError

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class Compressor:
    """The interface of a `compression` argument. Any object with these two methods will do."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        """Returns the tensor to reduce, and what `decompress` needs to know."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        raise NotImplementedError


class NoneCompressor(Compressor):
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


class FP16Compressor(Compressor):
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class BF16Compressor(Compressor):
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor.bfloat16() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class Compression:
    """The built-in values of the `compression` argument."""

    none: ClassVar[type[Compressor]] = NoneCompressor
    fp16: ClassVar[type[Compressor]] = FP16Compressor
    bf16: ClassVar[type[Compressor]] = BF16Compressor


# By identity: a subclass may have changed the methods, which then have to be called.
_WIRES = {
    id(compressor): shared.wire
    for own, shared in (
        (NoneCompressor, options.NoneCompressor),
        (FP16Compressor, options.FP16Compressor),
        (BF16Compressor, options.BF16Compressor),
    )
    for compressor in (own, shared)
}
UNCOMPRESSED = options.NoneCompressor.wire


def wire_of(compression: object) -> int | None:
    """The code with which the engine converts as it reduces, or None for a user's compressor."""
    wire = _WIRES.get(id(compression))
    if wire is None and not (
        hasattr(compression, "compress") and hasattr(compression, "decompress")
    ):
        raise UsageError(
            "compression must be Compression.none, fp16 or bf16, or have the methods compress and "
            f"decompress, not {compression!r}"
        )
    return wire


def reduce_compressed(
    tensors: Sequence[Tensor], compression: Any, reduce: Callable[[list[Tensor]], list[Tensor]]
) -> list[Tensor]:
    """Runs `reduce` between the two methods of a user's compressor."""
    compressed = [compression.compress(tensor) for tensor in tensors]
    reduced = reduce([tensor for tensor, _ in compressed])
    return [
        compression.decompress(tensor, ctx)
        for tensor, (_, ctx) in zip(reduced, compressed, strict=True)
    ]

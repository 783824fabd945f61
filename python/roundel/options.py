"""How a reduction combines its values, and how they travel."""

import warnings
from typing import Any, ClassVar, Final

from roundel.errors import UsageError

Average: Final = 0
Sum: Final = 1
Adasum: Final = 2
Min: Final = 3
Max: Final = 4
Product: Final = 5


class Compressor:
    """A form in which float32 and float64 values travel. The engine converts as it reduces."""

    wire: ClassVar[int]


class NoneCompressor(Compressor):
    wire = 0


class FP16Compressor(Compressor):
    wire = 1


class BF16Compressor(Compressor):
    wire = 2


class Compression:
    """The values of the `compression` argument."""

    none: ClassVar[type[Any]] = NoneCompressor
    fp16: ClassVar[type[Any]] = FP16Compressor
    bf16: ClassVar[type[Any]] = BF16Compressor


def resolve_op(average: bool | None, op: int | None) -> int:
    """The reduce op meant by `op` and its deprecated forerunner, `average`."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise UsageError("pass op or the deprecated average, not both")
    warnings.warn(
        "average is deprecated; use op=Average or op=Sum", DeprecationWarning, stacklevel=3
    )
    return Average if average else Sum

"""Small descriptions of samples and of sequences of them, by which ranks compare their data."""

import numbers
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from roundel._core.collectives import Array

#: How many samples stand for a sequence, and how many values for an array of floats.
_PROBED_ROWS, _PROBED_FLOATS = 64, 16
#: A sequence up to these sizes is read in full, and can be sent to the other ranks.
_MOST_BYTES, _MOST_ITEMS = 256 << 20, 1 << 21
_DEEPEST = 4


def is_sequence(value: Any) -> bool:
    """A list, or an array of any library with samples along its first axis."""
    if isinstance(value, list | range):
        return True
    has_axes = isinstance(getattr(value, "shape", None), Sized)
    return has_axes and (hasattr(value, "dtype") or hasattr(value, "__array__"))


def length_of(sequence: Any) -> int:
    """-1 for a scalar, and 0 where it is not known while a function is traced."""
    if isinstance(sequence, list | range):
        return len(sequence)
    return int(sequence.shape[0] or 0) if len(sequence.shape) > 0 else -1


def _stored_values(value: Any) -> Any:
    """Those of a sparse or ragged tensor, or else None."""
    if hasattr(value, "flat_values"):
        return value.flat_values
    if hasattr(value, "dense_shape"):
        return value.values
    if str(getattr(value, "layout", "")).startswith("torch.sparse"):
        return value.to_sparse_coo().coalesce().values()
    return None


def _as_array(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return np.asarray(value.numpy())
    return np.asarray(value)


def _leaves(item: Any, depth: int = 0) -> Iterator[Array | bytes]:
    """The parts of a sample, such as its image and its label."""
    if isinstance(item, str | bytes | os.PathLike):
        yield os.fsencode(item)
    elif isinstance(item, int):
        yield np.asarray(item) if abs(item) < 2**63 else str(item).encode()
    elif isinstance(item, list | range) and all(isinstance(x, numbers.Real) for x in item):
        array = np.asarray(item)
        yield repr(item).encode() if array.dtype.kind == "O" else array
    elif isinstance(item, list | tuple | Mapping):
        parts = [item[key] for key in sorted(item, key=str)] if isinstance(item, Mapping) else item
        for part in parts:
            yield from _leaves(part, depth)
    elif hasattr(item, "tocsr"):
        yield from (item.tocsr().indices, item.tocsr().data)
    elif (values := _stored_values(item)) is not None:
        yield from _leaves(values, depth)
    elif isinstance(item, float) or hasattr(item, "__array__") or hasattr(item, "getdata"):
        array = _as_array(item)
        if array.dtype.kind in "OSU":
            yield from _leaves(array.tolist(), depth)
        else:
            yield array
    elif isinstance(item, set | frozenset):
        yield repr(sorted(map(repr, item))).encode()
    elif hasattr(item, "__dict__") and not callable(item):
        yield from _leaves(vars(item), depth + 1) if depth < _DEEPEST else ()
    else:
        yield re.sub(r"0x[0-9a-f]+", "", repr(item)).encode()


def _checksum(leaf: Array | bytes, start: int = 0) -> int:
    return zlib.crc32(leaf if isinstance(leaf, bytes) else leaf.tobytes(), start)


def _spread(length: int, most: int) -> list[int]:
    return [int(each) for each in np.linspace(0, length - 1, min(length, most))]


class Summary(NamedTuple):
    """Floats are kept apart, since unlike processors prepare data that differs in its last bits."""

    checksum: int
    floats: Array

    @classmethod
    def of(cls, leaves: Sequence[Array | bytes]) -> "Summary":
        checksum, floats = 0, [np.zeros(0)]
        for leaf in leaves:
            if isinstance(leaf, bytes) or leaf.dtype.kind != "f":
                checksum = _checksum(leaf, checksum)
                continue
            checksum = _checksum(repr(leaf.shape).encode(), checksum)
            # Of those that are not zero, or else all rows of one-hot labels would look alike.
            (places,) = np.nonzero(np.abs(leaf.reshape(-1)) > 1e-6)
            places = places[_spread(len(places), _PROBED_FLOATS)]
            spots = np.zeros((2, _PROBED_FLOATS))
            spots[:, : len(places)] = leaf.reshape(-1)[places], places
            floats.append(spots.reshape(-1))
        return cls(checksum, np.concatenate(floats))

    def resembles(self, other: "Summary") -> bool:
        return (self.checksum, len(self.floats)) == (other.checksum, len(other.floats)) and bool(
            np.allclose(self.floats, other.floats, rtol=1e-4, atol=1e-5, equal_nan=True)
        )


class Column(NamedTuple):
    """The same part of several samples."""

    summary: Summary
    #: It varies, and not just by counting: ranks that agree on it have the same samples.
    identifies: bool
    #: The size of one, and whether it is of floats. A label comes before its input in this order.
    bulk: tuple[int, bool]


def columns_of(samples: Sequence[Any]) -> list[Column]:
    parted = [list(_leaves(sample)) for sample in samples]
    if len({len(each) for each in parted}) != 1:
        parted = [[leaf] for each in parted for leaf in each] or [[b""]]
    return [
        Column(Summary.of(each), _identifies(each), _bulk(each[0]))
        for each in zip(*parted, strict=True)
    ]


def _bulk(leaf: Array | bytes) -> tuple[int, bool]:
    return (len(leaf), False) if isinstance(leaf, bytes) else (leaf.size, leaf.dtype.kind == "f")


def _identifies(leaves: Sequence[Array | bytes]) -> bool:
    values = [leaf.item() for leaf in leaves if not isinstance(leaf, bytes) and leaf.ndim == 0]
    counts = values in ([*range(len(leaves))], [*range(1, len(leaves) + 1)])
    return len(set(map(_checksum, leaves))) > 1 and not counts


def agreeing(ours: Sequence[Column], theirs: Sequence[Column]) -> list[bool]:
    if len(ours) != len(theirs):
        return [False] * max(len(ours), 1)
    return [a.summary.resembles(b.summary) for a, b in zip(ours, theirs, strict=True)]


def are_same_samples(ours: Sequence[Column], theirs: Sequence[Column]) -> bool:
    """Random augmentation may make inputs differ, if something like a label agrees."""
    agree = agreeing(ours, theirs)
    if all(agree) or len(ours) != len(theirs):
        return all(agree)
    pairs = list(zip(ours, agree, strict=True))
    labels = [column.bulk for column, agrees in pairs if agrees and column.identifies]
    return bool(labels) and all(column.bulk > min(labels) for column, agrees in pairs if not agrees)


def _row_keys(sequence: Any) -> Array | None:
    """A hash of each sample, unless reading all of them would take long."""
    length = length_of(sequence)
    if isinstance(sequence, np.memmap):
        return None
    if hasattr(sequence, "tocsr"):
        weights = np.random.default_rng(0).random(sequence.shape[1])
        return _row_keys(np.asarray(sequence.tocsr() @ weights))
    if hasattr(sequence, "iloc"):
        try:
            hashes = sys.modules["pandas"].util.hash_pandas_object(sequence, index=False)
        except (KeyError, TypeError):
            return None
        return np.asarray(hashes)
    if isinstance(sequence, list | range):
        each = sum(np.size(leaf) for leaf in _leaves(sequence[0])) if length > 0 else 0
        if length > _MOST_ITEMS or 4 * each * length > _MOST_BYTES:
            return None
        if set(map(type, sequence)) == {int} and max(map(abs, sequence)) < 2**63:
            return _row_keys(np.array(sequence))
        return np.array([_key_of(item) for item in sequence], np.uint64)
    is_in_memory = isinstance(sequence, np.ndarray) or hasattr(sequence, "numpy")
    if not (is_in_memory or hasattr(sequence, "addressable_data")):
        return None
    if np.prod(tuple(sequence.shape), dtype=np.int64) * 4 > _MOST_BYTES:
        return None
    if not getattr(sequence, "is_cpu", True):
        return None
    array = _as_array(sequence)
    if array.dtype.kind in "OSUT":
        return _row_keys(array.tolist())
    rows = np.ascontiguousarray(array).reshape(length, array.size // max(length, 1)).view(np.uint8)
    rows = rows.view(np.uint32) if rows.shape[1] % 4 == 0 else rows
    weights = np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64)
    return np.asarray(np.einsum("ij,j->i", rows, weights | np.uint64(1), dtype=np.uint64))


def _key_of(item: Any) -> int:
    key = 0
    for leaf in _leaves(item):
        key = _checksum(leaf, key)
    return key


class Fingerprint(NamedTuple):
    """Of a sequence. The checksums are None if it is too large to be read in full."""

    length: int
    #: Of all samples, in their order and regardless of it.
    in_order: int | None
    in_any_order: int | None
    some_samples: Summary

    @classmethod
    def of(cls, sequence: Any) -> "Fingerprint":
        length = length_of(sequence)
        if (values := _stored_values(sequence)) is not None:
            return cls(length, None, None, cls.of(values).some_samples)
        rows = sequence.tocsr() if hasattr(sequence, "tocsr") else sequence
        rows = getattr(rows, "iloc", rows)
        probed = [rows[row : row + 1] for row in _spread(max(length, 0), _PROBED_ROWS)]
        summary = Summary.of(list(_leaves(probed)))
        keys = _row_keys(sequence)
        if keys is None:
            return cls(length, None, None, summary)
        return cls(length, _checksum(keys), _checksum(np.sort(keys)), summary)

    def is_reordering_of(self, other: "Fingerprint") -> bool:
        same_samples = (self.length, self.in_any_order) == (other.length, other.in_any_order)
        return same_samples and self.in_order != other.in_order

    def resembles(self, other: "Fingerprint") -> bool:
        if self.length != other.length or self.is_reordering_of(other):
            return False
        may_be_rounding = len(self.some_samples.floats) > 0
        return (may_be_rounding or self.in_order == other.in_order) and self.some_samples.resembles(
            other.some_samples
        )

"""Deals a dataset among the ranks so that every sample is seen exactly once."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel.errors import UsageError
from roundel.process_sets import ProcessSet, global_process_set
from roundel.runtime import rank, size


class IndexedShard:
    """Some of the samples of anything that has a length and takes an index."""

    def __init__(self, dataset: Any, indices: range) -> None:
        self.dataset = dataset
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indices[index]]


class StreamedShard:
    """Some of the samples of an iterable. It can be iterated as often as that can."""

    def __init__(self, dataset: Iterable[Any], first: int, stride: int) -> None:
        self.dataset = dataset
        self.first = first
        self.stride = stride

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.dataset, self.first, None, self.stride)


def _position(process_set: ProcessSet) -> tuple[int, int]:
    # Not through the global set's group, which a data-loader worker does not have.
    if process_set is global_process_set:
        return rank(), size()
    return process_set.group.rank, len(process_set.ranks)


def shard(dataset: Any, process_set: ProcessSet = global_process_set) -> Any:
    """Returns every N-th sample, starting at this rank's number. Nothing is dropped or repeated.

    `dataset` is an array, tensor or list; a tuple or dict of those, of equal length; a
    `tf.data.Dataset`; a map-style dataset, such as PyTorch's; or any other iterable. It must have
    the same order on every rank, so shuffle afterwards or with a shared seed.

    Shards differ in length by up to one sample, so a rank may have one batch more than another.
    End such a loop with `join()`, or use `shard_batches`.
    """
    index, count = _position(process_set)
    if isinstance(dataset, tuple | Mapping):
        columns = dataset if isinstance(dataset, tuple) else tuple(dataset.values())
        lengths = [
            len(column)
            for column in columns
            if hasattr(column, "shape") or isinstance(column, list)
        ]
        if len(set(lengths)) > 1:
            raise UsageError(f"the columns of a dataset must have one length, not {lengths}")
        shards = tuple(shard(column, process_set) for column in columns)
        return shards if isinstance(dataset, tuple) else dict(zip(dataset, shards, strict=True))
    if hasattr(dataset, "shard"):
        return dataset.shard(count, index)
    if isinstance(dataset, list | range) or hasattr(dataset, "shape"):
        return dataset[index::count]
    # Before the next test, because these inherit a __getitem__ that only raises.
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data is not None and isinstance(dataset, torch_data.IterableDataset):
        from roundel.torch.sharding import IterableShard

        return IterableShard(dataset, index, count)
    if isinstance(dataset, str | bytes | set | frozenset) or not (
        isinstance(dataset, Iterable) or _is_indexed(dataset)
    ):
        raise UsageError(f"cannot shard a {type(dataset).__name__}: it is not an ordered dataset")
    if _is_indexed(dataset):
        return IndexedShard(dataset, range(index, len(dataset), count))
    return StreamedShard(dataset, index, count)


def _is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def shard_batches(
    samples: int,
    batch_size: int,
    seed: int | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[NDArray[np.int64]]:
    """Returns this rank's batches for one epoch, as arrays of indices below `samples`.

    Every index is in exactly one batch of one rank, and every rank has the same number of batches,
    so no `join()` is needed. To make that so, batches may be somewhat below `batch_size`; they
    differ from each other by one sample at most. A `seed`, the same on every rank, shuffles.
    """
    index, count = _position(process_set)
    if batch_size < 1 or samples < 0:
        raise UsageError(f"cannot cut {samples} samples into batches of {batch_size}")
    batches = count * -(-samples // (batch_size * count))
    if samples < batches:
        raise UsageError(
            f"{samples} samples in batches of at most {batch_size} would leave some of the "
            f"{count} ranks with an empty batch"
        )
    order = np.arange(samples) if seed is None else np.random.default_rng(seed).permutation(samples)
    return np.array_split(order, batches)[index::count] if batches else []

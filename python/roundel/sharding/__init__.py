"""Deals a dataset among the ranks so that every sample is seen exactly once."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel.errors import UsageError
from roundel.process_sets import ProcessSet, global_process_set
from roundel.sharding._columns import shard_columns
from roundel.sharding._fingerprints import is_sequence
from roundel.sharding._indexed import IndexedShard, agree_on_samples
from roundel.sharding._members import Members
from roundel.sharding._streams import StreamedShard


def _is_a(dataset: Any, module: str, name: str) -> bool:
    """Imports no framework: a program that has not done so has none of its datasets."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, part, None)
    return kind is not None and isinstance(dataset, kind)


def shard(dataset: Any, process_set: ProcessSet = global_process_set) -> Any:
    """Returns this rank's part of a dataset. Nothing is dropped or repeated, also if it shuffles.

    All members call it, each with the whole dataset. Where their orders differ and cannot be made
    equal, it raises on all of them. docs/sharding.md lists what it takes.

    Shards differ in length, so a rank may have a batch more than another. End such a loop with
    `join()`, or use `shard_batches`.
    """
    members = Members.of(process_set)
    if isinstance(dataset, tuple | Mapping) or is_sequence(dataset):
        return shard_columns(dataset, members, lambda column: _shard_object(column, members))
    return _shard_object(dataset, members)


def _shard_object(dataset: Any, members: Members) -> Any:
    if _is_a(dataset, "tensorflow", "data.Dataset"):
        from roundel.sharding._tensorflow import shard_pipeline

        return shard_pipeline(dataset, members)
    if any(_is_a(dataset, "torch.utils.data", name) for name in _TORCH_KINDS):
        from roundel.sharding._torch import shard_for_torch

        return shard_for_torch(dataset, members)
    for module in ("keras", "tf_keras"):
        if _is_a(dataset, module, "utils.Sequence"):
            from roundel.sharding._keras import shard_py_dataset

            return shard_py_dataset(dataset, members, sys.modules[module].utils.Sequence)
    if isinstance(dataset, str | bytes | set | frozenset) or not (
        isinstance(dataset, Iterable) or _is_indexed(dataset)
    ):
        raise UsageError(f"cannot shard a {type(dataset).__name__}: it is not an ordered dataset")
    if _is_indexed(dataset):
        if callable(getattr(dataset, "shard", None)):
            agree_on_samples(dataset, members)
            return dataset.shard(members.count, members.index)
        return IndexedShard(dataset, members)
    streamed = StreamedShard(dataset, members)
    return iter(streamed) if isinstance(dataset, Iterator) else streamed


_TORCH_KINDS = "DataLoader", "IterableDataset", "Sampler"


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
    differ from each other by one sample at most. A `seed` shuffles. All members call it, and the
    first one's seed counts.
    """
    members = Members.of(process_set)
    everyone = members.gather("a number of samples", (samples, batch_size, seed))
    if len({each[:2] for each in everyone}) > 1:
        raise members.refusal(
            f"their samples and batch sizes are {[each[:2] for each in everyone]}",
            "give shard_batches the size of the whole dataset, and one batch size",
        )
    seed = everyone[0][2]
    if batch_size < 1 or samples < 0:
        raise UsageError(f"cannot cut {samples} samples into batches of {batch_size}")
    batches = members.count * -(-samples // (batch_size * members.count))
    if samples < batches:
        raise UsageError(
            f"{samples} samples in batches of at most {batch_size} would leave some of the "
            f"{members.count} ranks with an empty batch"
        )
    order = np.arange(samples) if seed is None else np.random.default_rng(seed).permutation(samples)
    return np.array_split(order, batches)[members.own] if batches else []

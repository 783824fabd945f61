"""Shards PyTorch's loaders, samplers and iterable datasets."""

import copy
import functools
import itertools
import numbers
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from roundel.sharding import _compat
from roundel.sharding._attributes import Snapshot
from roundel.sharding._indexed import agree_on_samples
from roundel.sharding._members import Members
from roundel.sharding._randomness import SharedRandomness
from roundel.sharding._streams import StreamedShard

_MOST_WORKERS = 1024
#: A sampler that is longer is taken to be endless, and is never listed.
_MOST_INDICES = 1 << 26


class IterableShard(StreamedShard, data.IterableDataset):  # type: ignore[misc]
    """Each of a loader's workers keeps every N-th sample of those that it is given."""

    def __init__(self, dataset: Any, members: Members) -> None:
        super().__init__(dataset, members)
        # By worker. Their copies of this object last for one epoch, so they count in shared memory.
        self._worker_passes = None
        self._is_told_the_pass = False
        if self._randomness is not None:
            self._worker_passes = torch.zeros(_MOST_WORKERS, dtype=torch.int64, device="cpu")
            self._worker_passes.share_memory_()
            _extend_loaders()

    def batches_of(self, loader: Any, start: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        """Makes a look one batch of the loader. Workers read ahead, so only their loader can tell
        that from an epoch."""
        assert self._worker_passes is not None
        has_workers = loader.num_workers > 0
        if has_workers:
            self._worker_passes.fill_(self._passes)
        self.look = 1 if has_workers else loader.batch_size or 1
        self._is_told_the_pass = has_workers
        try:
            batches = start(loader)
            first = list(itertools.islice(batches, 1))
        finally:
            self.look, self._is_told_the_pass = 1, False
        if has_workers:
            if self._may_look():
                yield from first
                first, self._looks = [], 0
            self._passes += 1
        yield from first
        yield from batches

    def _start_over(self, randomness: SharedRandomness) -> None:
        worker = data.get_worker_info()
        if worker is None or self._worker_passes is None:
            super()._start_over(randomness)
            return
        epoch = int(self._worker_passes[worker.id])
        # Here and not later, since a loader may end a worker at any item.
        self._worker_passes[worker.id] += not self._is_told_the_pass
        randomness.start_over(epoch, worker.id)
        # Datasets shuffle by this too, and a loader draws it from its rank's generator.
        object.__setattr__(worker, "seed", randomness.seed_for(epoch) + worker.id)


@functools.cache
def _extend_loaders() -> None:
    """A dataset is not told who reads it, and the program may make the loader itself."""
    start = data.DataLoader.__iter__

    @functools.wraps(start)
    def iterate(loader: Any) -> Any:
        shard = loader.dataset
        if isinstance(shard, IterableShard) and shard._worker_passes is not None:
            return shard.batches_of(loader, start)
        return start(loader)

    data.DataLoader.__iter__ = iterate


class _SamplerShard(data.Sampler):  # type: ignore[misc]
    def __init__(self, sampler: Any, members: Members) -> None:
        self.sampler = sampler
        self._members = Members(members.index, members.count, None)

    def __len__(self) -> int:
        return self._members.share_of(len(self.sampler))

    def __getattr__(self, name: str) -> Any:
        """Such as `set_epoch`."""
        if name.startswith("_") or name == "sampler":
            raise AttributeError(name)
        return getattr(self.sampler, name)


class _OwnIndices(_SamplerShard):
    """For a sampler that always gives the same indices. A rank owns every N-th of them by value,
    and takes those in its own sampler's order, so that ranks need not shuffle alike."""

    def __iter__(self) -> Iterator[int]:
        order = np.fromiter(self.sampler, np.int64)
        own = np.argsort(order, kind="stable")[self._members.own]
        yield from order[np.sort(own)].tolist()


class _EveryNth(_SamplerShard):
    """For any other sampler, of indices or of batches."""

    def __init__(self, sampler: Any, members: Members) -> None:
        super().__init__(sampler, members)
        self._stream = StreamedShard(sampler, members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._stream)


def _indices_of(sampler: Any, members: Members) -> set[int | None]:
    """Checksums of the indices in each of two passes, whatever their order."""
    randomness, untouched = SharedRandomness(sampler, members), Snapshot(sampler)

    def one_pass() -> int | None:
        if not hasattr(sampler, "__len__") or sampler.__len__() > _MOST_INDICES:
            return None
        indices = iter(sampler)
        first = list(itertools.islice(indices, 1))
        if not all(isinstance(each, numbers.Integral) for each in first):
            return None
        return zlib.crc32(np.sort(np.fromiter(itertools.chain(first, indices), np.int64)).data)

    try:
        return {randomness.run(one_pass) for _ in range(2)}
    finally:
        untouched.restore()


def _shard_sampler(sampler: Any, members: Members) -> Any:
    if type(sampler) is data.BatchSampler:
        if type(sampler.sampler) is data.SequentialSampler:
            return _EveryNth(sampler, members)
        own = _shard_sampler(sampler.sampler, members)
        return data.BatchSampler(own, sampler.batch_size, sampler.drop_last)
    if members.process_set is None or isinstance(sampler, Iterator):
        return _EveryNth(sampler, members)
    everyone = members.gather("a sampler", _indices_of(sampler, members))
    if getattr(sampler, "num_replicas", 1) > 1:
        raise members.refusal(
            f"a {type(sampler).__name__} gives each rank its part already", "leave out shard"
        )
    if any(len(each) > 1 or None in each for each in everyone):
        return _EveryNth(sampler, members)
    for member, theirs in enumerate(everyone):
        if theirs != everyone[0]:
            raise members.difference(member, "the indices that their samplers give")
    return _OwnIndices(sampler, members)


def _shard_loader(loader: Any, members: Members) -> Any:
    """A copy keeps the class and all options, and loads only this rank's samples."""
    _compat.LOADERS.require()
    shard = copy.copy(loader)
    parts = vars(shard)  # A loader refuses assignments to them.
    parts["_iterator"] = None
    if isinstance(loader.dataset, data.IterableDataset):
        members.gather(f"a loader of an iterable with {loader.num_workers} workers", None)
        parts["dataset"] = IterableShard(loader.dataset, members)
        return shard
    if hasattr(loader.dataset, "__len__"):
        agree_on_samples(loader.dataset, members)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    parts[name] = _shard_sampler(parts[name], members)
    return shard


def shard_for_torch(dataset: Any, members: Members) -> Any:
    if isinstance(dataset, data.DataLoader):
        return _shard_loader(dataset, members)
    if isinstance(dataset, data.IterableDataset):
        return IterableShard(dataset, members)
    return _shard_sampler(dataset, members)

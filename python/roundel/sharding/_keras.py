"""Shards a `PyDataset`, or Keras 2's `Sequence`, by its batches."""

import copy
import functools
from typing import Any

import numpy as np

from roundel.errors import UsageError
from roundel.sharding._indexed import adopt_first_order, compare_samples, orders_of, reordered
from roundel.sharding._members import Members
from roundel.sharding._randomness import SharedRandomness

_OPTIONS = "workers", "use_multiprocessing", "max_queue_size"


def _batches_of(dataset: Any) -> int | None:
    """None if it is endless."""
    batches = dataset.num_batches if hasattr(type(dataset), "num_batches") else len(dataset)
    return None if batches is None else int(batches)


class _BatchShard:
    """Every N-th batch. The dataset's hooks, in which it shuffles, draw shared random numbers."""

    def __init__(self, dataset: Any, members: Members) -> None:
        has_options = all(hasattr(type(self), name) for name in _OPTIONS)  # Keras 2 has none.
        super().__init__(**{name: getattr(dataset, name) for name in _OPTIONS if has_options})
        batches = _batches_of(dataset)
        kind = "an endless PyDataset" if batches is None else f"a PyDataset of {batches} batches"
        if not adopt_first_order(dataset, kind, members):
            compare_samples(dataset, batches, members)
        if batches is not None and 0 < batches < members.count:
            raise UsageError(
                f"{kind} would leave some of the {members.count} ranks with none: make them smaller"
            )
        self.dataset = dataset
        #: None for as long as nobody announces epochs, as in Keras 2.
        self._is_in_epoch: bool | None = None
        self._members = Members(members.index, members.count, None)
        self._randomness = SharedRandomness(dataset, members) if members.count > 1 else None

    @property
    def num_batches(self) -> int | None:
        batches = _batches_of(self.dataset)
        return None if batches is None else self._members.share_of(batches)

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("an endless PyDataset has no length")
        return self.num_batches

    def __getitem__(self, index: int) -> Any:
        if (batches := self.num_batches) is not None:
            index = range(batches)[index]
        return self.dataset[index * self._members.count + self._members.index]

    def on_epoch_begin(self) -> None:
        self._is_in_epoch = True
        self._run_hook("on_epoch_begin")

    def on_epoch_end(self) -> None:
        # Keras 3 ends an epoch twice on a rank whose batches do not fill its last execution.
        if self._is_in_epoch is not False:
            self._is_in_epoch = None if self._is_in_epoch is None else False
            self._run_hook("on_epoch_end")

    def _run_hook(self, name: str) -> None:
        hook = getattr(self.dataset, name, lambda: None)
        randomness = self._randomness
        if randomness is None or getattr(hook, "__module__", "").startswith(
            ("keras.", "tf_keras.")
        ):
            hook()
            return
        before, drawn = orders_of(self.dataset), randomness.checksum()
        twin = _with_own_lists(self.dataset)
        randomness.run(hook)
        after = orders_of(self.dataset)
        if drawn != randomness.checksum() or not reordered(before, after):
            return
        # It has shuffled with no number that is shared: by a seed, or by a generator out of reach.
        # Ranks cannot ask each other here, but only in the first case can the shuffle be repeated.
        randomness.run(getattr(twin, name))
        if paths := reordered(after, orders_of(twin)):
            raise UsageError(
                f"the dataset's {name} shuffles its {paths[0]} differently on each rank, so shard "
                "cannot give every sample exactly once: shuffle with NumPy, random or PyTorch"
            )


def _with_own_lists(dataset: Any) -> Any:
    """A copy on which a hook can run without changing the original."""
    twin = copy.copy(dataset)
    for name, value in vars(dataset).items():
        if isinstance(value, list | dict) or (type(value) is np.ndarray and value.ndim == 1):
            vars(twin)[name] = copy.copy(value)
    return twin


@functools.cache
def _shard_class(base: type) -> type:
    """`fit` goes by the class, and a program may have Keras 2 or Keras 3."""

    def reduce(shard: Any) -> tuple[Any, ...]:
        return _blank_shard, (base,), vars(shard)

    return type("PyDatasetShard", (_BatchShard, base), {"__reduce__": reduce})


def _blank_shard(base: type) -> Any:
    return object.__new__(_shard_class(base))


def shard_py_dataset(dataset: Any, members: Members, base: type) -> Any:
    return _shard_class(base)(dataset, members)

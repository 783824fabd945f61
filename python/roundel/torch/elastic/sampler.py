"""A sampler that deals what is left of an epoch to however many ranks there are."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sized

import torch

from roundel._core.runtime import rank, size
from roundel.errors import UsageError

__all__ = ["ElasticSampler"]


class ElasticSampler(torch.utils.data.Sampler):  # type: ignore[misc]
    """Put it in a `TorchState`, call `record_batch` after each batch, and `set_epoch` between
    epochs.

    So that all ranks get equally many samples, it repeats up to `size() - 1` of the epoch's first.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self._has_begun = False
        self._is_resuming = False
        self._generator_state: torch.Tensor | None = None
        #: The samples that the pass under way has given, and how many of them before a commit.
        self._drawn = self._drawn_at_commit = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch, unless a restart has just brought this one back."""
        if self._is_resuming and epoch == self.epoch:
            return
        self.epoch = epoch
        self.processed_num = 0
        self._has_begun = self._is_resuming = False
        self._generator_state = None
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has trained on its next `batch_size` samples."""
        if batch_size and self.processed_num >= len(self.dataset):
            raise UsageError(
                f"the ElasticSampler has recorded all of epoch {self.epoch} already; call its "
                "set_epoch between epochs, and give record_batch the batch size of one rank"
            )
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch = state_dict["epoch"]
        self.processed_num = state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deals the samples that have not been recorded."""
        self.num_replicas = size()
        self.rank = rank()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        # The same ones wherever the epoch was interrupted.
        self._padding = order[: self.num_replicas]
        self.num_samples = math.ceil(len(self.remaining_indices) / self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        # A DataLoader has just drawn a seed, which the epoch did once already before the restart.
        if self._generator_state is not None:
            torch.set_rng_state(self._generator_state)
        self._generator_state = None
        self._has_begun, self._is_resuming = True, False
        padded = itertools.chain(self.remaining_indices, itertools.cycle(self._padding))
        self.indices = list(itertools.islice(padded, self.rank, self.total_size, self.num_replicas))
        self._drawn = self._drawn_at_commit = 0
        try:
            for index in self.indices:
                self._drawn += 1
                yield index
        finally:
            self._drawn = self._drawn_at_commit = 0

    def __len__(self) -> int:
        return self.num_samples

    def _note_commit(self) -> None:
        """One commit may come before the first batch is trained on. A later one must record it."""
        if self.processed_num == 0 and 0 < self._drawn_at_commit < self._drawn:
            raise UsageError(
                "the ElasticSampler has recorded no batch of this epoch, so a restart would repeat "
                "them; call its record_batch after each batch"
            )
        self._drawn_at_commit = self._drawn

    def _resume(self) -> None:
        self._is_resuming = True
        # One that records nothing, as for validation, has no interrupted epoch to go on with.
        was_interrupted = self._has_begun and self.processed_num > 0
        self._generator_state = torch.get_rng_state() if was_interrupted else None

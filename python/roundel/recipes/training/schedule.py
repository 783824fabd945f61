"""The batches of an epoch, and the learning rate of each step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roundel.errors import UsageError
from roundel.recipes.data.samples import Indices

EARLY_STOPPING_PATIENCE = 10

_BATCHES_SORTED_TOGETHER = 20
_PLATEAU_FACTOR = 0.2
_PLATEAU_PATIENCE = 5
_PLATEAU_DELTA = 1e-4
_LOWEST_RATE = 1e-10


@dataclass(frozen=True)
class Scaling:
    #: The samples of one step, over all ranks.
    batch: int
    rate: float
    explanation: str


def scale(kind: str, batch_size: int, batch_denom: int, base_rate: float, ranks: int) -> Scaling:
    if kind == "weak":
        batch, rate = batch_size * ranks, base_rate * math.sqrt(batch_size / batch_denom)
        formula = f"{base_rate:g} * sqrt({batch_size} / {batch_denom})"
    else:
        if batch_size < ranks:
            raise UsageError(
                f"strong scaling cannot divide a batch of {batch_size} by {ranks} ranks"
            )
        batch, rate, formula = batch_size, base_rate * ranks, f"{base_rate:g} * {ranks}"
    explanation = (
        f"Effective batch size: {batch} ({batch / ranks:g} a rank, {kind} scaling)\n"
        f"Effective learning rate: {rate:g} ({formula})"
    )
    return Scaling(batch, rate, explanation)


def deal(samples: int, batch: int, seed: Sequence[int], lengths: Indices | None) -> list[Indices]:
    """An epoch's batches over all ranks. They hold each sample once, and differ by one at most."""
    random = np.random.default_rng(seed)
    batches = np.array_split(random.permutation(samples), -(-samples // batch))
    if lengths is None:
        return batches
    # Texts of like length need little padding. Sorting only a window keeps the batches random.
    grouped: list[Indices] = []
    for start in range(0, len(batches), _BATCHES_SORTED_TOGETHER):
        window = batches[start : start + _BATCHES_SORTED_TOGETHER]
        pool = np.concatenate(window)
        grouped += np.array_split(pool[np.argsort(lengths[pool], kind="stable")], len(window))
    return [grouped[each] for each in random.permutation(len(grouped))]


@dataclass(frozen=True)
class Schedule:
    peak: float
    epochs: int
    warmup_epochs: float
    #: The share of the peak at which the warm-up starts.
    start: float
    #: Whether the rate falls in a straight line after the warm-up, to zero after the last step.
    falls: bool
    on_plateau: bool = False

    def rate(self, epoch: int, step: int, steps: int, losses: Sequence[float]) -> float:
        """`losses` are the validation losses of the epochs so far."""
        share, before, after = 1.0, epoch + step / steps, epoch + (step + 1) / steps
        if after < self.warmup_epochs:
            share = self.start + (1 - self.start) * after / self.warmup_epochs
        elif self.falls and before > self.warmup_epochs:
            share = (self.epochs - before) / (self.epochs - self.warmup_epochs)
        if self.on_plateau:
            return max(self.peak * share * _PLATEAU_FACTOR ** _plateaus(losses), _LOWEST_RATE)
        return self.peak * share


def _plateaus(losses: Sequence[float]) -> int:
    count, waited, best = 0, 0, math.inf
    for loss in losses:
        waited += 1
        if loss < best - _PLATEAU_DELTA:
            waited, best = 0, loss
        elif waited == _PLATEAU_PATIENCE:
            count, waited = count + 1, 0
    return count


def has_stalled(losses: Sequence[float]) -> bool:
    return bool(losses) and len(losses) - 1 - int(np.argmin(losses)) >= EARLY_STOPPING_PATIENCE

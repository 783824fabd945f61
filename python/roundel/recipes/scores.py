"""Scores a classifier on labelled samples, each of which counts once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel.recipes.data.feeds import Failures, Feed, run_over
from roundel.recipes.data.samples import Indices
from roundel.recipes.framework import Forward
from roundel.recipes.ranks import SharedError, counted, warn

_LOWEST_PROBABILITY = 1e-7  # As in Keras' cross-entropy.


@dataclass(frozen=True)
class Scores:
    labels: Indices
    predicted: Indices
    loss: float
    failures: Failures

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.labels == self.predicted))

    def by_class(self, names: Sequence[str]) -> dict[str, dict[str, float | None]]:
        actual, claimed, right = (
            np.bincount(each, minlength=len(names)).tolist()
            for each in (self.labels, self.predicted, self.labels[self.labels == self.predicted])
        )
        return {
            name: {
                "samples": actual[at],
                "precision": right[at] / claimed[at] if claimed[at] else None,
                "recall": right[at] / actual[at] if actual[at] else None,
            }
            for at, name in enumerate(names)
        }


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def score(
    feed: Feed, labels: Indices, probabilities: Forward, batch_size: int, concurrency: int = 1
) -> Scores:
    def compute(inputs: Any, indices: Indices) -> NDArray[Any]:
        rows = probabilities(inputs)
        of_label = rows[np.arange(len(rows)), labels[indices]].astype(np.float64)
        return np.stack([rows.argmax(axis=1), -np.log(of_label.clip(_LOWEST_PROBABILITY))], axis=1)

    outputs = run_over(feed, compute, batch_size, "Evaluating", concurrency)
    require_readable(outputs.failures, len(feed), "validation")
    readable = outputs.readable()
    predicted, losses = outputs.rows[readable].T
    return Scores(labels[readable], predicted.astype(np.int64), losses.mean(), outputs.failures)


def require_readable(failures: Failures, total: int, purpose: str) -> None:
    """All ranks call this with the same arguments."""
    if len(failures) == total:
        example = next(iter(failures.values()))
        raise SharedError(f"none of the {total} {purpose} images can be read; {example}", 2)


def report_unreadable(failures: Sequence[str]) -> None:
    for each in failures:
        warn(f"cannot read {each}")
    if failures:
        warn(f"skipped {counted(len(failures), 'unreadable image')}")

"""The measurements, and the statistics over them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

# Labels of the series that are no contender's own.
LOCAL_ADD = "Local a += b"
FLAT = "Roundel, one flat tensor"
TRACED = "With the timeline"
BARE = "Bare allreduce"
CHECKED = "Empty step, checked"
UNCHECKED = "Empty step"
SHARDED = "Roundel, sharded"
ZERO = "DDP and ZeroRedundancyOptimizer on Roundel"


def state_of(label: str) -> str:
    """The label of the bytes that a series' optimizer keeps on a rank."""
    return f"{label}: state"


def alone(name: str) -> str:
    """The label of a contender's training steps without communication."""
    return f"{name}, alone"


@dataclass(frozen=True)
class Estimate:
    """A median, with the quartiles around it."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Estimate":
        if len(samples) == 1:
            return Estimate(samples[0], samples[0], samples[0])
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return Estimate(median, low, high)


@dataclass
class Results:
    # Facts about the run, for the head of the report.
    setup: dict[str, str] = field(default_factory=dict)
    # Why a contender is absent.
    skipped: dict[str, str] = field(default_factory=dict)
    # By case and label, one sample a round: seconds a call, a share of a core, or bytes.
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    # The Markdown of a suite that makes its own, by title.
    sections: dict[str, str] = field(default_factory=dict)

    def value(self, case: str, label: str) -> Estimate | None:
        samples = self.samples.get(case, {}).get(label)
        return Estimate.of(samples) if samples else None

    def ratio(self, case: str, top: str, bottom: str, less: str | None = None) -> Estimate | None:
        """(top - less) / bottom, taken within each round, so that the machine's drift cancels."""
        series = self.samples.get(case, {})
        if any(label not in series for label in (top, bottom, less) if label):
            return None
        tops = series[top]
        if less:
            tops = [a - b for a, b in zip(tops, series[less], strict=True)]
        return Estimate.of([a / b for a, b in zip(tops, series[bottom], strict=True)])

    def hidden(self, case: str, name: str) -> Estimate | None:
        """The share of a bare allreduce's time that it does not add to a training step."""
        added = self.ratio(case, name, BARE, less=alone(name))
        return added and Estimate(1 - added.median, 1 - added.high, 1 - added.low)

    def added_time(self, case: str, name: str, against: str) -> Estimate | None:
        """What training together adds to one contender's step, over what it adds to another's."""
        series = self.samples.get(case, {})
        labels = (name, alone(name), against, alone(against))
        if any(label not in series for label in labels):
            return None
        rounds = zip(*(series[label] for label in labels), strict=True)
        return Estimate.of([(a - b) / (c - d) for a, b, c, d in rounds])

    def efficiency(self, case: str, name: str) -> Estimate | None:
        return self.ratio(case, alone(name), name)

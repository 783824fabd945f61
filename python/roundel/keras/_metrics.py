"""Makes the metrics of a whole job out of those of its ranks."""

import math
import numbers
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

import roundel
from roundel.basics import ProcessSet, Sum
from roundel.keras._backend import backend, dialect
from roundel.keras._replicas import flattened, layout_of, write_flattened
from roundel.keras._version import keras

Logs = dict[str, Any]
#: By name, a rank's value and its weight.
Entries = dict[str, tuple[Any, float]]


def as_number(value: Any) -> Any:
    """A float or an array of floats, or None for what cannot be averaged."""
    if isinstance(value, numbers.Real):
        return float(value)
    if not hasattr(value, "__array__"):
        return None
    array = value if isinstance(value, np.ndarray) else dialect.read(value)
    if array.dtype.kind not in "biuf":
        return None
    return array.astype(np.float64) if array.ndim else float(array)


def numbers_in(logs: Mapping[str, Any]) -> Logs:
    converted = {key: as_number(value) for key, value in logs.items()}
    return {key: value for key, value in converted.items() if value is not None}


def are_equal(first: Any, second: Any) -> bool:
    return np.array_equal(first, second, equal_nan=True)


def weighed(logs: Mapping[str, Any], samples: float, validation_samples: float) -> Entries:
    return {
        key: (value, validation_samples if str(key).startswith("val_") else samples)
        for key, value in numbers_in(logs).items()
    }


def weighted_means(everyone: Iterable[Entries]) -> Logs:
    by_key: dict[str, list[tuple[Any, float]]] = {}
    for entries in everyone:
        for key, entry in entries.items():
            if entry[1] > 0:
                by_key.setdefault(key, []).append(entry)
    means = {}
    for key, pairs in by_key.items():
        first = pairs[0][0]
        if all(are_equal(value, first) for value, _ in pairs):
            means[key] = first
        elif all(np.shape(value) == np.shape(first) for value, _ in pairs):
            means[key] = sum(v * weight for v, weight in pairs) / sum(w for _, w in pairs)
    return means


def samples_seen(model: Any) -> float:
    """Since the metrics were reset. It is 0 if a step of the model's own tracks no loss."""
    for metric in model.metrics:
        if metric.name == "loss" and hasattr(metric, "count"):
            return float(dialect.read(backend.read_metric_variable(model, metric.count)))
    return 0.0


def _holds_sums(metric: Any) -> bool:
    """Whether ranks' states are to be added. The others are averaged, which also gives the exact
    result for a ratio of sums, and does not multiply a value that is merely assigned."""
    update = type(metric).update_state
    code = getattr(getattr(update, "__wrapped__", update), "__code__", None)
    return (
        update.__module__.startswith(keras.__name__ + ".")
        or isinstance(metric, keras.metrics.Mean | keras.metrics.Sum)
        or "assign_add" in getattr(code, "co_names", ())
        or any(dialect.read(each).dtype.kind in "iu" for each in metric.variables)
    )


class Tally(NamedTuple):
    """Describes a rank's `MetricState` to the others."""

    layout: list[tuple[int, ...]]
    digest: int


class MetricState:
    """The variables of a model's metrics. Pooling those, and not the results, is exact also for
    what is no mean over samples, such as AUC."""

    def __init__(self, model: Any) -> None:
        self._model = model
        leaves = [
            each
            for metric in model.metrics
            for each in (metric.metrics if type(metric).__name__ == "CompileMetrics" else [metric])
        ]
        found = {id(each): (each, _holds_sums(leaf)) for leaf in leaves for each in leaf.variables}
        self._variables = [variable for variable, _ in found.values()]
        self.values = flattened(self._variables) if found else np.zeros(0)
        sizes = list(map(math.prod, layout_of(self._variables)))
        self._is_sum = np.repeat(np.array([flag for _, flag in found.values()], bool), sizes)
        self.tally = Tally(layout_of(self._variables), zlib.crc32(self.values.tobytes()))

    def results_with(self, total: Any, ranks: int, is_one_data_set: bool) -> "JobResults":
        """`total` is the sum of so many ranks' states."""
        own = numbers_in(self._model.get_metrics_result())
        pooled = np.where(self._is_sum, total, total / ranks)
        write_flattened(self._variables, self.values if is_one_data_set else pooled)
        try:
            return JobResults(own, numbers_in(self._model.get_metrics_result()))
        finally:
            write_flattened(self._variables, self.values)


class JobResults(NamedTuple):
    own: Logs
    pooled: Logs

    def put_into(self, logs: Logs, prefix: str = "") -> None:
        """Spares what a step of the model's own has logged under the name of a metric."""
        for name, value in self.pooled.items():
            logged = as_number(logs.get(prefix + name))
            if logged is None or np.shape(logged) != np.shape(value):
                continue
            if np.allclose(logged, self.own[name], rtol=1e-6, atol=0, equal_nan=True):
                logs[prefix + name] = value


def pool_states(
    state: MetricState | None,
    tallies: Mapping[int, Tally],
    process_set: ProcessSet,
    is_validation: bool,
) -> JobResults:
    """Every member calls it, with the tallies of those that have a state."""
    layouts = [each.layout for each in tallies.values()]
    if len(layouts) < 2 or not layouts[0] or any(each != layouts[0] for each in layouts):
        return JobResults({}, {})
    values = state.values if state else np.zeros(sum(map(math.prod, layouts[0])))
    total = roundel.allreduce(values, op=Sum, name="roundel.keras.metrics", process_set=process_set)
    if state is None:
        return JobResults({}, {})
    # Ranks that all validate on the whole set must not count its samples once each.
    is_one_data_set = is_validation and len({each.digest for each in tallies.values()}) == 1
    return state.results_with(total, len(tallies), is_one_data_set)

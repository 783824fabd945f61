"""Stands in for the data of an elastic `fit`, and deals them in an order that can be resumed."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import roundel
from roundel.basics import rank
from roundel.errors import UsageError
from roundel.keras._backend import backend, dialect
from roundel.keras._sample_order import Indices, Span, remaining_batches
from roundel.keras._version import BACKEND, IS_KERAS_3, keras

__all__ = ["ResumableData", "Span", "take_over"]

_POOL_OPTIONS = "workers", "use_multiprocessing", "max_queue_size"


class ResumableData(keras.utils.Sequence):  # type: ignore[misc]
    def __init__(self, load: Callable[[Indices], Any], span: Span, source: Any = None) -> None:
        """`source` is the user's own `PyDataset`, if the samples are its batches."""
        is_pooled = IS_KERAS_3 and source is not None
        super().__init__(**{name: getattr(source, name) for name in _POOL_OPTIONS if is_pooled})
        self._load, self._span, self._source = load, span, source
        self._steps = span.steps[rank()]
        self._past: Sequence[Span] = ()
        self._batches: list[Indices] = []
        self.begin_epoch(0, ())

    def begin_epoch(self, epoch: int, past: Sequence[Span]) -> None:
        self._past = past
        self._batches = remaining_batches(epoch, past, self._span, rank())

    @property
    def batches_to_pass_over(self) -> int:
        if not self._batches:  # The last execution too, though it may be a short one.
            return self._steps + self._span.steps_per_execution - 1
        return self._steps - len(self._batches)

    def spans_after(self, batch: int) -> list[Span]:
        return [*self._past, self._span._replace(trained=batch + 1 - self.batches_to_pass_over)]

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, index: int) -> Any:
        batches = self._batches  # Keras reads ahead in other threads.
        if index < self._steps - len(batches):  # Of full size, since Keras may stack it on others.
            return self._load(np.arange(min(self._span.batch_size, self._span.counts[rank()])))
        return self._load(batches[index - self._steps])

    def on_epoch_begin(self) -> None:
        if self._source is not None:
            self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        if self._source is not None:
            self._source.on_epoch_end()


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: _mapped(function, each) for key, each in nest.items()}
    if isinstance(nest, list | tuple):
        return tuple(_mapped(function, each) for each in nest)
    return None if nest is None else function(nest)


def _is_sliceable(column: Any) -> bool:
    has_rows = len(getattr(column, "shape", ())) > 0
    return has_rows and (hasattr(column, "__array__") or hasattr(column, "tocsr"))


def _sliceable(column: Any) -> Any:
    if hasattr(column, "tocsr"):
        return column.tocsr()
    if hasattr(column, "iloc"):
        return np.asarray(column).reshape(len(column), -1)
    return dialect.read(column) if hasattr(column, "numpy") else np.asarray(column)


def _rows(column: Any, indices: Any) -> Any:
    rows = column[indices]
    if rows.dtype.kind in "OSU" and BACKEND == "tensorflow":
        return backend.dense(rows)  # Keras takes text only as a tensor.
    return rows.astype(keras.backend.floatx()) if rows.dtype == np.float64 else rows


def _split_off_validation(arguments: dict[str, Any], columns: Any, count: int) -> int:
    """As `fit` would. Returns the number of samples that are left for training."""
    fraction = arguments["validation_split"]
    if not fraction or arguments["validation_data"] is not None:
        return count
    kept: int = math.floor(count * (1 - fraction))
    if not 0 < kept < count:
        raise UsageError(f"validation_split={fraction} cannot divide {count} samples")
    arguments["validation_data"] = _mapped(lambda each: _rows(each, slice(kept, None)), columns)
    return kept


def _with_shapes(data: ResumableData) -> Any:
    """Keras 2 takes no axis of a `Sequence`'s batches to be fixed, which some layers need."""
    import tensorflow as tf

    def spec_of(rows: Any) -> Any:
        return tf.TensorSpec([None, *rows.shape[1:]], tf.as_dtype(rows.dtype))

    batches = tf.data.Dataset.from_generator(
        lambda: map(data.__getitem__, range(len(data))), output_signature=_mapped(spec_of, data[0])
    )
    return batches.apply(tf.data.experimental.assert_cardinality(len(data))).prefetch(2)


def take_over(model: Any, arguments: dict[str, Any]) -> ResumableData | None:
    """Changes the arguments of `fit`, if the data can be indexed. Every rank calls it."""
    x, shuffle, limit = arguments["x"], arguments["shuffle"], arguments["steps_per_epoch"]
    columns = (x, arguments["y"], arguments["sample_weight"])
    columns = columns if columns[2] is not None else columns[: 1 if columns[1] is None else 2]
    leaves = [each for each in dialect.flatten(columns) if each is not None]
    count, batch_size, source = 0, 1, None
    if isinstance(x, keras.utils.Sequence) and len(columns) == 1:
        count, source = getattr(x, "num_batches", None) or 0 if IS_KERAS_3 else len(x), x
    elif all(map(_is_sliceable, leaves)) and len({each.shape[0] for each in leaves}) == 1:
        count = leaves[0].shape[0]
        batch_size = arguments["batch_size"] or (math.ceil(count / limit) if limit else 32)
    # Without a shuffle, a short epoch goes on where the last one ended.
    is_suitable = count > 0 and (shuffle or not limit or limit * batch_size >= count)
    if not all(roundel.allgather_object(is_suitable, "roundel.keras.data")):
        return None

    if source is None:
        columns = _mapped(_sliceable, columns)
        count = _split_off_validation(arguments, columns, count)
        arguments["validation_batch_size"] = arguments["validation_batch_size"] or batch_size

    def load(indices: Indices) -> Any:
        if source is not None:
            return source[int(indices[0])]
        return _mapped(lambda each: _rows(each, indices), columns)

    own = count, min(math.ceil(count / batch_size), limit or count)
    counts, steps = zip(*roundel.allgather_object(own, "roundel.keras.data"), strict=True)
    at_once = int(getattr(model, "steps_per_execution", None) or 1)
    data = ResumableData(load, Span(counts, steps, batch_size, at_once, bool(shuffle)), source)
    has_dense_arrays = source is None and not any(hasattr(each, "tocsr") for each in leaves)
    x = _with_shapes(data) if has_dense_arrays and not IS_KERAS_3 else data
    arguments.update(x=x, y=None, sample_weight=None, batch_size=None, shuffle=False)
    arguments.update(steps_per_epoch=None, validation_split=0.0)
    return data

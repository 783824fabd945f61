"""The layer whose tables are sharded over the ranks."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf

from roundel import device_lookup
from roundel._core.collectives import Array
from roundel._core.runtime import size
from roundel._core.xla import ReadOperand
from roundel.device_lookup import Sizes
from roundel.errors import MismatchError, UsageError
from roundel.keras._version import IS_KERAS_3, keras
from roundel.process_sets import global_process_set
from roundel.shard_loads import REMEDY
from roundel.sharded_tables import DEFAULT_CHUNK, Shard, ShardedTables
from roundel.tensorflow import _compat, _compiled, _devices, _ops
from roundel.tensorflow._backward_order import in_order
from roundel.tensorflow._compiled import is_compiling, refusal
from roundel.tensorflow.embedding import _on_device
from roundel.tensorflow.embedding._initializers import initializer_of
from roundel.tensorflow.embedding._layers import (
    Bags,
    Embedding,
    Layer,
    backing,
    bags_of,
    pool,
    run_on_host,
    unconverted,
)
from roundel.tensorflow.reducer import embedding_shards

#: The attribute of a shard that says whether other ranks hold parts of its table.
IS_CUT = "_roundel_is_cut"
_ADDITIVE = keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2


def _combiner_of(table: int, embedding: Any) -> str | None:
    """Refuses a layer that would compute something else once it is sharded."""
    if getattr(type(embedding), "call", None) not in (Embedding.call, keras.layers.Embedding.call):
        raise UsageError(
            f"embeddings[{table}] must be an Embedding, of this module or of Keras, with no call "
            f"of its own, not a {type(embedding).__name__}"
        )
    if embedding.weights:
        raise UsageError(
            f"embeddings[{table}] has allocated its whole table: pass it unbuilt, and bring "
            "values in with set_weights"
        )
    for name in ("mask_zero", "lora_rank"):
        if getattr(embedding, name, None):
            raise UsageError(f"embeddings[{table}] sets {name}, which is not supported")
    if embedding.dtype != "float32":
        raise UsageError(f"embeddings[{table}] is {embedding.dtype}, not float32")
    return getattr(embedding, "combiner", None)


def _check_can_be_cut(table: int, embedding: Any) -> None:
    for name, kinds in (
        ("embeddings_regularizer", _ADDITIVE),
        ("embeddings_constraint", (keras.constraints.NonNeg,)),
    ):
        if type(getattr(embedding, name)) not in (type(None), *kinds):
            raise UsageError(
                f"embeddings[{table}] is cut into slices, so its {name} must work element by "
                f"element: one of {[kind.__name__ for kind in kinds]}"
            )


class _OnOneRank(keras.regularizers.Regularizer):  # type: ignore[misc]
    """The loss is a mean over the ranks, of which just one has the shard."""

    def __init__(self, regularizer: Any) -> None:
        self._regularizer = regularizer

    def __call__(self, values: Any) -> Any:
        return size() * self._regularizer(values)


def _regularizer_of(embedding: Any, shard: Shard) -> Any:
    regularizer = embedding.embeddings_regularizer
    if regularizer is None or shard.rows == 0:
        return None
    return regularizer if shard.replicated else _OnOneRank(regularizer)


def _check_compiled_batch(layer: Any, shards: list[Shard], read: ReadOperand) -> None:
    """Runs within a compiled function, which has locked the variables, and so hands them over."""

    def read_rows(table: int, start: int, stop: int) -> Any:
        place, shard = next(each for each in enumerate(shards) if each[1].table == table)
        return read(1 + place, np.float32, start * shard.columns, stop * shard.columns)

    tables = layer._tables
    layer._note_restoration()
    summaries = read(0, np.int64, 0, 5 * len(tables.inputs)).reshape(-1, 5).tolist()
    bags, ids = tables.count(summaries, read_rows, "compiled")
    for other in range(size() if tables.dp_input else 0):
        for position in np.flatnonzero((bags[other] != bags[0]) | (ids[other] != ids[0])):
            raise MismatchError(
                f"under jit_compile=True all ranks' ids must have one shape, but input {position} "
                f"has {ids[0, position]} ids for {bags[0, position]} vectors on rank 0, and "
                f"{ids[other, position]} for {bags[other, position]} on rank {other}. Batch with "
                "drop_remainder=True, or set jit_compile=False"
            )


@dataclass
class _Arguments:
    """Hides the unbuilt layers from Keras, which would take them for parts of the model."""

    embeddings: list[Any]
    options: dict[str, Any]


@keras.utils.register_keras_serializable("roundel")
class DistributedEmbedding(Layer):
    """Shards `embeddings`, which must be unbuilt, over all ranks.

    It maps a list of ids to a list of outputs, for this rank's samples. Every rank must make the
    same calls, forward and backward. It has a variable for each table, which is empty where this
    rank owns nothing of it.
    """

    def __init__(
        self,
        embeddings: Iterable[Any],
        strategy: str = "basic",
        column_slice_threshold: int | None = None,
        row_slice_threshold: int | None = None,
        dp_input: bool = True,
        input_table_map: Sequence[int] | None = None,
        data_parallel_threshold: int | None = None,
        gpu_embedding_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        layers = list(embeddings)
        options: dict[str, Any] = {
            "strategy": strategy,
            "column_slice_threshold": column_slice_threshold,
            "row_slice_threshold": row_slice_threshold,
            "dp_input": dp_input,
            "input_table_map": None if input_table_map is None else list(input_table_map),
            "data_parallel_threshold": data_parallel_threshold,
            "gpu_embedding_size": gpu_embedding_size,
        }
        self._arguments = _Arguments(layers, options)
        combiners = [_combiner_of(*each) for each in enumerate(layers)]
        self._tables = tables = ShardedTables(layers, combiners, **options)
        self.strategy = tables.strategy
        for table, layer in enumerate(layers):
            if tables.is_cut(table):
                _check_can_be_cut(table, layer)
        self._table_variables = list(map(self._add_shard, layers, tables.shards))
        if IS_KERAS_3:  # It keeps the variables in a list from a tf.train.Checkpoint.
            for shard, held in self._held():
                setattr(self, f"{shard.name}_of_{shard.rows}_{shard.columns}", held)
        # Keras itself applies these, as it would for the layers that they stand in for.
        self._regularizing = {
            str(table): keras.layers.Activation(
                "linear", activity_regularizer=layer.activity_regularizer, dtype=layer.dtype_policy
            )
            for table, layer in enumerate(layers)
            if layer.activity_regularizer is not None
        }
        self._preserve_input_structure_in_config = True  # Or Keras 2 unwraps a list of one.
        self.built = True
        self._register_shards()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keras 2 copies a layer without constructing one."""
        super().__setstate__(state)
        self._register_shards()

    def _register_shards(self) -> None:
        _compat.EMBEDDING.require()
        for shard, held in self._held():
            if not shard.replicated:
                embedding_shards[id(held)] = held
                vars(held)[IS_CUT] = self._tables.is_cut(shard.table)
                vars(held)["assign"] = functools.partial(self._assign, shard.table)
        self.__dict__["_restorations"] = self._latest_restorations()

    def _assign(self, table: int, value: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras loads arrays through this, past the layer, in `Model.set_weights` and from .h5."""
        if isinstance(value, np.ndarray):
            self._note_restoration()
            self._tables.loads.before_assignment(table, self._read)
        held = self._table_variables[table]
        return type(held).assign(held, value, *args, **kwargs)

    def _latest_restorations(self) -> list[int]:
        """A `tf.train.Checkpoint` calls nothing, but leaves a rising number on what it restores."""
        return [getattr(each, "_self_update_uid", -1) for each in (self, *self._table_variables)]

    def _note_restoration(self) -> None:
        latest = self._latest_restorations()
        if latest == self._restorations:
            return
        self.__dict__["_restorations"] = latest
        tables = zip(self._tables.shards, latest[1:], strict=True)
        if all(number == max(latest) for shard, number in tables if shard.rows > 0):
            self._tables.loads.after_unknown_file()
        else:
            self._tables.loads.after_file_without_them()

    def _read(self, table: int, start: int, stop: int) -> Any:
        with tf.init_scope():
            return tf.gather(backing(self._table_variables[table]), tf.range(start, stop)).numpy()

    def _add_shard(self, embedding: Any, shard: Shard) -> Any:
        with _on_device.device_of(shard):
            return self.add_table(
                shard.name,
                (shard.rows, shard.columns),
                dtype="float32",
                initializer=initializer_of(embedding, shard),
                regularizer=_regularizer_of(embedding, shard),
                constraint=embedding.embeddings_constraint if shard.rows > 0 else None,
                trainable=embedding.trainable,
            )

    def _held(self) -> list[tuple[Shard, Any]]:
        return list(zip(self._tables.shards, self._table_variables, strict=True))

    @unconverted
    def call(self, inputs: Sequence[Any]) -> list[Any]:
        tables = self._tables
        with tables.reading_ids():
            given = [bags_of(*each) for each in tables.with_combiners(inputs)]
            for bags in given:
                tables.check_output_axes(bags.axes)
        if is_compiling():
            parts = self._look_up_compiled(given)
        elif _devices.is_gpu_wanted() and not _compat.in_save_context():
            parts = self._look_up_on_gpu(given)
        else:
            parts = self._look_up_on_host(given)

        outputs = []
        for position, table in enumerate(self.strategy.input_table_map):
            part = tf.cast(parts[position], self._arguments.embeddings[table].compute_dtype)
            output = self._arrange(part, position, given)
            regularize = self._regularizing.get(str(table))
            outputs.append(output if regularize is None else regularize(output))
        return outputs

    def _look_up_by_ops(
        self, given: list[Bags], bags: Sizes, ids: Sizes, after_backward: Callable[[], Any]
    ) -> list[tf.Tensor]:
        tables = self._tables
        held = list(map(backing, self._table_variables))
        return device_lookup.of(tables).run(
            _on_device.Operations(tables, held, after_backward),
            {
                position: device_lookup.Bags(each.ids, each.offsets[1:] - each.offsets[:-1])
                for position, each in zip(tables.inputs, given, strict=True)
            },
            bags,
            ids,
        )

    def _look_up_on_gpu(self, given: list[Bags]) -> list[tf.Tensor]:
        tables = self._tables

        def count(summaries: Array) -> Array:
            self._note_restoration()
            counts = tables.count(summaries.reshape(-1, 5).tolist(), self._read, "on a GPU")
            return np.array(counts, np.int32).reshape(-1)

        def count_backward() -> np.int32:
            tables.loads.updates += 1
            return np.int32(0)

        (counts,) = run_on_host(self, count, [_on_device.summarize(given)], [tf.int32])
        shape = 2, size(), len(tables.widths)
        flat = counts.numpy() if tf.executing_eagerly() else tf.unstack(counts, math.prod(shape))
        return self._look_up_by_ops(
            given,
            lambda rank, position: flat[np.ravel_multi_index((0, rank, position), shape)],
            lambda rank, position: flat[np.ravel_multi_index((1, rank, position), shape)],
            lambda: run_on_host(self, count_backward, [], [tf.int32]),
        )

    def _look_up_compiled(self, given: list[Bags]) -> list[tf.Tensor]:
        """XLA fixes all sizes, and takes each rank's to be this one's."""
        tables = self._tables
        if not all(self.strategy.input_ids_list) and not tables.dp_input:
            raise refusal(type(self).__name__, "a rank without inputs cannot know the batch's size")
        if _devices.is_home_on_gpu() and any(x.offloaded for x in chain(*self.strategy.shards)):
            raise refusal(type(self).__name__, "gpu_embedding_size leaves tables in host memory")
        site = _ops._site(type(self).__name__, _ops.Address.of(global_process_set))
        held = [(shard, backing(each)) for shard, each in self._held() if shard.rows > 0]
        layer = weakref.proxy(self)  # XLA's functions are kept for good.
        checking = functools.partial(_check_compiled_batch, layer, [shard for shard, _ in held])
        operands = [_on_device.summarize(given), *(tf.convert_to_tensor(x) for _, x in held)]
        _compiled.call_host(site, checking, operands)

        def count_backward(_: object) -> None:
            layer._tables.loads.updates += 1

        ids = [tf.size(each.ids) for each in given]
        bags = [tf.size(each.offsets) - 1 for each in given]
        if not tables.dp_input:
            bags = [bags[0] // size()] * len(tables.widths)
        return self._look_up_by_ops(
            given,
            lambda _, position: bags[position],
            lambda _, position: ids[position],
            lambda: _compiled.call_host(site, count_backward, []),
        )

    def _look_up_on_host(self, given: list[Bags]) -> list[tf.Tensor]:
        tables = self._tables
        counts, sizes, work = self._route(given)
        pooled = []
        for (shard, held), (rows, numbers, lengths) in zip(self._held(), work, strict=True):
            with _on_device.device_of(shard):
                # An empty variable puts the exchange on the path to this table's gradient, also
                # on a rank that owns none.
                values = backing(held)
                if shard.rows > 0:
                    values = pool(
                        values, rows, numbers, lengths, tables.combiners[shard.table] == "mean"
                    )
                pooled.append(tf.reshape(values, [-1]))
        (flat,) = in_order(lambda joined: [self._send(counts, *joined)], [tf.concat(pooled, 0)])
        return list(tf.split(flat, sizes, num=len(tables.widths)))

    def _route(self, given: list[Bags]) -> tuple[tf.Tensor, tf.Tensor, list[Any]]:
        """The counts, the sizes of the outputs, and each shard's arguments for `pool`."""
        tables = self._tables

        def route(*arrays: Array) -> list[Array]:
            self._note_restoration()
            bags = list(zip(arrays[::2], arrays[1::2], strict=True))
            counts, work = tables.route(bags, self._read)
            results = [counts, tables.output_sizes(counts)]
            for rows, offsets, sizes in work:
                results += [rows, np.repeat(np.arange(len(sizes)), np.diff(offsets)), sizes]
            return results

        inputs = [tensor for bags in given for tensor in (bags.ids, bags.offsets)]
        counts, sizes, *work = run_on_host(
            self, route, inputs, [tf.int64] * (2 + 3 * len(tables.shards))
        )
        for tensor in (sizes, *work):
            tensor.set_shape([None])
        return counts, sizes, [work[first : first + 3] for first in range(0, len(work), 3)]

    def _send(self, counts: tf.Tensor, pooled: tf.Tensor) -> tf.Tensor:
        def exchange(function: Callable[..., Array], values: Any) -> tf.Tensor:
            inputs = [counts, tf.convert_to_tensor(values)]
            return tf.ensure_shape(run_on_host(self, function, inputs, [tf.float32])[0], [None])

        def send(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            outputs = exchange(self._tables.send_outputs, values)
            return outputs, lambda gradients: exchange(self._tables.return_gradients, gradients)

        return tf.custom_gradient(send)(pooled)

    def _arrange(self, values: tf.Tensor, position: int, given: list[Bags]) -> Any:
        width = self._tables.widths[position]
        if self._tables.dp_input:
            return given[position].arrange(values, width)
        batch = given[0].axes[0] if given else None
        return tf.reshape(values, [-1 if batch is None else batch // size(), width])

    def get_weights(self, all_ranks: bool = False) -> list[Array]:
        """The whole tables on rank 0, and on the others too if `all_ranks`. All ranks call it."""
        self._note_restoration()
        return self._tables.get_weights(self._read, all_ranks)

    def set_weights(self, weights: Any, chunk: int = DEFAULT_CHUNK, use_lock: bool = False) -> None:
        """Shards rank 0's whole tables: arrays or paths of .npy files. All ranks call it.

        Only rank 0 reads, so `use_lock` makes no difference.
        """

        def write(table: int, start: int, rows: Array) -> None:
            slices = tf.IndexedSlices(tf.constant(rows), tf.range(start, start + len(rows)))
            backing(self._table_variables[table]).scatter_update(slices)

        self._note_restoration()
        self._tables.set_weights(weights, chunk, write)

    def save_own_variables(self, store: Any) -> None:
        for shard, held in self._held():
            store[shard.name] = held.numpy()
        store["updates"] = np.array([self._tables.loads.updates])

    def load_own_variables(self, store: Any) -> None:
        names = set(store.keys())
        for shard, held in self._held():
            if shard.name not in names or tuple(store[shard.name].shape) != tuple(held.shape):
                raise UsageError(
                    f"the file holds another shard of table {shard.table} than this rank's: "
                    + REMEDY
                )
        self._note_restoration()
        updates = int(np.asarray(store["updates"])[0]) if "updates" in names else None
        self._tables.loads.before_own_file(self._read, updates)
        for shard, held in self._held():
            type(held).assign(held, np.asarray(store[shard.name]))

    def get_config(self) -> dict[str, Any]:
        layers = [keras.layers.serialize(layer) for layer in self._arguments.embeddings]
        return {**super().get_config(), "embeddings": layers, **self._arguments.options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DistributedEmbedding":
        layers = [keras.layers.deserialize(layer) for layer in config["embeddings"]]
        return cls(layers, **{name: config[name] for name in config.keys() - {"embeddings"}})

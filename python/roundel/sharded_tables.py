"""What the embedding layers of all frameworks share. It sees arrays, and holds no table."""

import contextlib
import functools
import numbers
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from roundel import _native
from roundel._core.collectives import Array, broadcast_
from roundel._core.objects import allgather_object
from roundel._core.runtime import init, is_initialized, rank, size
from roundel.errors import MismatchError, UsageError
from roundel.process_sets import global_process_set
from roundel.shard_loads import Loads, Read
from roundel.vocabulary import Vocabulary as Vocabulary  # Where earlier pickles look for it.
from roundel.vocabulary import explaining_join, surroundings

#: In the name of each variable that belongs to one rank, and so in those of its optimizer's state.
SHARD_MARK = "roundel_shard"
DEFAULT_CHUNK = 1 << 27


def is_shard(variable: Any) -> bool:
    """For TensorFlow and Keras, which link an optimizer's variable to its weight only by name."""
    return SHARD_MARK in (getattr(variable, "name", None) or "")


def refuse_to_broadcast_shards(variables: Sequence[Any]) -> None:
    if any(map(is_shard, variables)) and size() > 1:
        raise UsageError(
            "this would overwrite each rank's embedding shards; use the broadcast function or "
            "callback of roundel.tensorflow.embedding"
        )


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """Sizes are often written as floats, such as 5e9."""
    is_number: bool = isinstance(value, numbers.Real)
    if is_number and least <= value < 2**63 and value % 1 == 0:
        return int(value)
    raise UsageError(f"{name} must be a whole number from {least} to 2**63 - 1, not {value!r}")


def check_combiner(combiner: str | None) -> str | None:
    if combiner not in (None, "sum", "mean"):
        raise UsageError(f'combiner must be None, "sum" or "mean", not {combiner!r}')
    return combiner


def check_axes(axes: int, combiner: str | None, is_dense: bool) -> None:
    if not is_dense and (axes != 2 or combiner is None):
        raise UsageError(
            "ragged or sparse ids need 2 axes and a combiner, "
            f"but these have {axes} and the combiner is {combiner}"
        )
    if combiner is not None and axes < 2:
        raise UsageError(f"a combiner pools the last of at least 2 axes, but the ids have {axes}")


class Shard(NamedTuple):
    """A rank's rectangle of a table. It has no rows where the rank owns nothing of that table."""

    table: int
    first_row: int
    rows: int
    first_column: int
    columns: int
    offloaded: bool = False
    replicated: bool = False

    @property
    def name(self) -> str:
        """Says where it lies, so that a checkpoint of another shard does not pass for its own."""
        if self.replicated:
            return f"replica_{self.table}"
        return f"{SHARD_MARK}_{self.table}_at_{self.first_row}_{self.first_column}"

    def draw(self, seed: int) -> Array:
        """Uniform in (-1, 1), by position in the table, and so the same however that is cut."""
        values: Array = _native.draw_rows(seed % 2**64, *self[:5])
        return values.reshape(self.rows, self.columns)


def _shape_of(table: int, embedding: Any) -> tuple[int, int]:
    for rows, width in (("input_dim", "output_dim"), ("num_embeddings", "embedding_dim")):
        if hasattr(embedding, rows) and hasattr(embedding, width):
            return (
                whole_number(rows, getattr(embedding, rows), 1),
                whole_number(width, getattr(embedding, width), 1),
            )
    raise UsageError(f"embeddings[{table}] is a {type(embedding).__name__}, not an embedding layer")


class DistEmbeddingStrategy:
    """Plans which of `world_size` ranks holds what. It needs no job. Sizes count elements."""

    def __init__(
        self,
        embeddings: Sequence[Any],
        world_size: int,
        strategy: str = "basic",
        input_table_map: Sequence[int] | None = None,
        column_slice_threshold: int | None = None,
        row_slice_threshold: int | None = None,
        data_parallel_threshold: int | None = None,
        gpu_embedding_size: int | None = None,
    ) -> None:
        self.shapes = [_shape_of(*each) for each in enumerate(embeddings)]
        tables = range(len(self.shapes)) if input_table_map is None else input_table_map
        self.input_table_map = [whole_number("an entry of input_table_map", i) for i in tables]
        if not self.input_table_map:
            raise UsageError("there must be at least one table, and one input")
        self.world_size = whole_number("world_size", world_size, 1)
        budget = gpu_embedding_size
        self._arguments = (
            self.shapes,
            self.world_size,
            str(strategy),
            self.input_table_map,
            whole_number("column_slice_threshold", column_slice_threshold or 0),
            whole_number("row_slice_threshold", row_slice_threshold or 0),
            whole_number("data_parallel_threshold", data_parallel_threshold or 0),
            None if budget is None else whole_number("gpu_embedding_size", budget),
        )
        ranks = range(self.world_size)
        #: By rank, the inputs that it looks up for all ranks, and supplies if `dp_input` is false.
        self.input_ids_list = [self._plan.inputs_of(each) for each in ranks]
        #: By rank, what it holds.
        self.shards = [[Shard(*held) for held in self._plan.shards_of(each)] for each in ranks]

    @functools.cached_property
    def _plan(self) -> _native.EmbeddingPlan:
        return _native.EmbeddingPlan(*self._arguments)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plan"}


class ShardBags(NamedTuple):
    """What a rank pools from one shard. Bag i holds `rows[offsets[i] : offsets[i + 1]]`."""

    rows: Array
    offsets: Array
    #: The number of ids in each, with those that lie in other shards.
    sizes: Array


class ShardedTables:
    """This rank's part in a layer. All methods that take or return arrays are collective."""

    def __init__(
        self,
        embeddings: Sequence[Any],
        combiners: Sequence[str | None],
        *,
        dp_input: bool,
        **options: Any,
    ) -> None:
        if not is_initialized():
            init()
        for name in () if dp_input else ("row_slice_threshold", "data_parallel_threshold"):
            if options.pop(name):
                warnings.warn(f"{name} has no effect with dp_input=False", stacklevel=3)
        self.strategy = strategy = DistEmbeddingStrategy(embeddings, size(), **options)
        self.combiners = list(combiners)
        self.dp_input = bool(dp_input)
        self._place = rank(), size()
        held = {shard.table: shard for shard in strategy.shards[rank()]}
        #: One for each table, so that all ranks list their variables alike.
        self.shards = [
            held.get(table, Shard(table, 0, 0, 0, width))
            for table, (_, width) in enumerate(strategy.shapes)
        ]
        #: By input.
        self.widths = [strategy.shapes[table][1] for table in strategy.input_table_map]
        #: The inputs that this rank is called with.
        self.inputs = list(range(len(self.widths))) if dp_input else strategy.input_ids_list[rank()]
        layout = [[each._replace(offloaded=False) for each in own] for own in strategy.shards]
        facts = layout, strategy.input_table_map, self.combiners, self.dp_input
        self._fingerprint = zlib.crc32(repr(facts).encode())
        self.loads = self._new_loads()
        self._enter_process()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "loads" not in state:  # An earlier release has pickled it.
            self.loads = self._new_loads()
            self.loads.after_unknown_file()
        self._enter_process()

    def _new_loads(self) -> Loads:
        return Loads({s.table: (s.rows, s.columns) for s in self.shards if not s.replicated})

    def _enter_process(self) -> None:
        surroundings.note_layer(self)
        self._unshared_calls = surroundings.unshared_calls

    def is_cut(self, table: int) -> bool:
        shapes = (
            (s.rows, s.columns) for own in self.strategy.shards for s in own if s.table == table
        )
        return any(shape != self.strategy.shapes[table] for shape in shapes)

    def _on_plan(self) -> tuple[_native.Group, _native.EmbeddingPlan]:
        if self._place != (rank(), size()):
            raise UsageError(
                f"this layer holds the shards of rank {self._place[0]} of {self._place[1]}, but "
                f"this is rank {rank()} of {size()}: move tables with get_weights and set_weights"
            )
        return global_process_set.group, self.strategy._plan

    @contextlib.contextmanager
    def reading_ids(self) -> Iterator[None]:
        """If this raises, the ranks that wait in `route` get an error too."""
        try:
            self._on_plan()
            yield
        except Exception as error:
            _native.decline_route(global_process_set.group, ascii(error))
            raise

    def with_combiners(self, inputs: Any) -> list[tuple[Any, str | None]]:
        """Takes what the layer was called with."""
        if not isinstance(inputs, list | tuple) or len(inputs) != len(self.inputs):
            given = len(inputs) if isinstance(inputs, list | tuple) else type(inputs).__name__
            raise UsageError(f"expected a list of the ids of the inputs {self.inputs}; got {given}")
        tables = [self.strategy.input_table_map[each] for each in self.inputs]
        return [(ids, self.combiners[table]) for ids, table in zip(inputs, tables, strict=True)]

    def check_output_axes(self, axes: Sequence[int | None]) -> None:
        """Takes an output's shape less its width. A rank cannot know that of another's input."""
        if not self.dp_input and (not axes or any(length != 1 for length in axes[1:])):
            raise UsageError(
                "with dp_input=False an input needs a combiner and 2 axes, or one id a sample, "
                f"but one would give outputs for the shape {list(axes)}"
            )

    def _refuse_unshared_keys(self) -> None:
        if self.dp_input and self._unshared_calls != surroundings.unshared_calls:
            self._unshared_calls = surroundings.unshared_calls
            raise UsageError(
                "there are layers with and without dp_input, so tell each IntegerLookup which it "
                "feeds: shared=True where ranks pass their own samples, and else shared=False"
            )
        if surroundings.take_stray_keys() and size() > 1:
            raise UsageError(
                "an IntegerLookup with shared=False has numbered keys on this rank alone, so with "
                "dp_input=True a key would get another row on each rank: leave out shared=False"
            )

    def route(self, bags: Sequence[tuple[Any, Any]], read: Read) -> tuple[Array, list[ShardBags]]:
        """Takes (ids, offsets) for each of `inputs`. Returns the counts, as [rank, input], of the
        outputs, and what to pool from each of `shards`."""
        flat = [(_flat(ids, np.int64), _flat(offsets, np.int64)) for ids, offsets in bags]
        counts, tables = self._begin_batch(_native.route_ids, flat, "the layer", read)
        return counts, [ShardBags(*each) for each in tables]

    def count(self, summaries: Sequence[Any], read: Read, how: str) -> tuple[Array, Array]:
        """In place of `route`, for a framework that moves the ids itself, as `how` says.

        For each of `inputs` it takes the bags, the ids, the lowest, the highest, and whether the
        offsets are valid. Returns the counts of bags and of ids, each as [rank, input].
        """
        bags, ids = self._begin_batch(_native.count_batch, summaries, f"the layer {how}", read)
        return bags, ids.reshape(bags.shape)

    def _begin_batch(
        self, native: Callable[..., Any], own: Sequence[Any], call: str, read: Read
    ) -> tuple[Array, Any]:
        by_input = dict(zip(self.inputs, own, strict=True))
        given = list(map(by_input.get, range(len(self.widths))))
        with self.reading_ids():
            self._refuse_unshared_keys()
        send = functools.partial(native, *self._on_plan(), given, self.dp_input)
        fingerprint = zlib.crc32(call.encode(), self._fingerprint)
        # With the fingerprint, the news of a load costs a step nothing.
        has_loaded = self.loads.is_pending
        with explaining_join():
            counts, rest = send(fingerprint + (has_loaded << 32))
        if has_loaded or len(counts) == 0:
            self._agree(call, read=read)
            counts, rest = send(fingerprint)
        return counts.reshape(size(), -1), rest

    def output_sizes(self, counts: Array) -> Array:
        sizes: Array = np.multiply(counts[rank()], self.widths, dtype=np.int64)
        return sizes

    def send_outputs(self, counts: Array, pooled: Any) -> Array:
        """From the pooled bags of the shards, joined flat, to the outputs, likewise."""
        flat = _flat(counts, np.int64), _flat(pooled, np.float32)
        outputs: Array = _native.send_outputs(*self._on_plan(), *flat)
        return outputs

    def return_gradients(self, counts: Array, gradients: Any, scale: float = 1.0) -> Array:
        """The reverse. It multiplies those of all but replicas by `scale`."""
        flat = _flat(counts, np.int64), _flat(gradients, np.float32)
        pooled: Array = _native.return_gradients(*self._on_plan(), *flat, scale)
        self.loads.updates += 1
        return pooled

    def get_weights(self, read: Read, all_ranks: bool) -> list[Array]:
        def load(shard: Shard, first: int, elements: int) -> Array:
            return _flat(read(shard.table, first, first + elements // shard.columns), np.float32)

        self._agree(f"get_weights(all_ranks={bool(all_ranks)})", read=read)
        tables = []
        for shard, shape in zip(self.shards, self.strategy.shapes, strict=True):
            whole = _native.gather_table(
                *self._on_plan(), shard.table, functools.partial(load, shard)
            )
            if rank() == 0 or all_ranks:
                tables.append(whole.reshape(shape) if rank() == 0 else np.empty(shape, np.float32))
            if all_ranks:
                broadcast_(tables[-1], 0, "roundel.embedding.table")
        return tables

    def set_weights(
        self, weights: Any, chunk: int, write: Callable[[int, int, Array], None]
    ) -> None:
        """`write(table, start, rows)` overwrites rows of this rank's shard. Rank 0 alone reads
        `weights`, and nothing is written unless all of them fit."""

        def produce(whole: Array, first: int, elements: int) -> Array:
            return _flat(whole[first : first + elements // whole.shape[1]], np.float32)

        def store(shard: Shard, first: int, values: Array) -> None:
            write(shard.table, first, values.reshape(-1, shard.columns))

        tables: list[Any] = [None] * len(self.shards)
        fault = None
        try:
            chunk = whole_number("chunk", chunk, 1)
            tables = self._open(weights) if rank() == 0 else tables
        except Exception as error:
            fault = str(error)
        self._agree(f"set_weights(chunk={chunk})", fault)
        for shard, whole in zip(self.shards, tables, strict=True):
            callbacks = functools.partial(produce, whole), functools.partial(store, shard)
            _native.scatter_table(*self._on_plan(), shard.table, chunk, *callbacks)
        self.loads.forget()
        self.loads.updates = 0

    def _open(self, weights: Any) -> list[Array]:
        shapes = self.strategy.shapes
        if not isinstance(weights, list | tuple) or len(weights) != len(shapes):
            raise UsageError(f"weights must be a list of {len(shapes)} arrays or .npy paths")
        tables = []
        for table, (given, shape) in enumerate(zip(weights, shapes, strict=True)):
            is_path = isinstance(given, str | os.PathLike)
            try:
                whole = np.lib.format.open_memmap(given, "r") if is_path else np.asarray(given)
            except Exception as error:
                raise UsageError(f"cannot read weights[{table}]: {error}") from None
            if whole.shape != shape or whole.dtype.kind not in "fiu":
                raise UsageError(
                    f"weights[{table}] must hold numbers in the shape {shape}, "
                    f"not {whole.dtype} in {whole.shape}"
                )
            tables.append(whole)
        return tables

    def _agree(self, call: str, fault: str | None = None, read: Read | None = None) -> None:
        """With `read`, the call needs the tables to be whole."""
        report = self.loads.report(read) if read else None
        own = self._fingerprint, call, fault, report
        everyone = allgather_object(own, "roundel.embedding.weights")
        for peer, (_, _, their_fault, _) in enumerate(everyone):
            if their_fault is not None:
                raise UsageError(f"on rank {peer}, {their_fault}")
        for peer, (fingerprint, their_call, _, _) in enumerate(everyone):
            if fingerprint != everyone[0][0]:
                raise MismatchError(f"the layers of ranks 0 and {peer} differ in tables or options")
            if their_call != everyone[0][1]:
                raise MismatchError(f"rank 0 called {everyone[0][1]}, and rank {peer} {their_call}")
        if report is not None:
            self.loads.settle([each[-1] for each in everyone])


def _flat(values: Any, dtype: type) -> Array:
    return np.ascontiguousarray(values, dtype).reshape(-1)

"""The layers that stay on one rank, and the forms that ids may have."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from roundel._core.xla import ReadOperand
from roundel.errors import UsageError
from roundel.keras._version import BACKEND, IS_KERAS_3, keras
from roundel.sharded_tables import check_axes, check_combiner, whole_number
from roundel.tensorflow import _compat, _devices
from roundel.tensorflow._compat import in_save_context
from roundel.tensorflow._compiled import call_host, is_compiling, refusal
from roundel.tensorflow._ops import local_site, no_autograph
from roundel.vocabulary import Vocabulary

if BACKEND != "tensorflow":
    raise ImportError(f"these layers need Keras' TensorFlow back end, not {BACKEND}")


class Bags(NamedTuple):
    """Output i pools `ids[offsets[i] : offsets[i + 1]]`."""

    ids: tf.Tensor
    offsets: tf.Tensor
    #: The shape of the outputs, less their width, as far as it is known while tracing.
    axes: list[int | None]
    #: Takes their values and their width, and gives them that shape.
    arrange: Callable[[tf.Tensor, int], Any]


def _integers(ids: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(ids), tf.int64)  # Keras' inputs are floats by default.


def _histogram(values: tf.Tensor, count: Any) -> tf.Tensor:
    """How often each number below `count` occurs. A GPU has no such kernel for int64."""
    ones = tf.ones_like(values, tf.float64)
    return tf.cast(tf.math.unsorted_segment_sum(ones, values, count), tf.int64)


def range_of(ids: tf.Tensor) -> list[tf.Tensor]:
    """The lowest and the highest. For int64, a GPU has a kernel for the latter only."""
    return [tf.bitwise.invert(tf.reduce_max(tf.bitwise.invert(ids))), tf.reduce_max(ids)]


def _as_ragged(ids: tf.SparseTensor) -> tf.RaggedTensor:
    """Their entries may be in any order. XLA has no `tf.sparse.reorder`."""
    samples, count = ids.indices[:, 0], ids.shape[0]
    lengths = _histogram(samples, ids.dense_shape[0] if count is None else count)
    values = tf.gather(ids.values, tf.argsort(samples, stable=True))
    return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)


def bags_of(ids: Any, combiner: str | None) -> Bags:
    if isinstance(ids, tf.RaggedTensor) and combiner is None:
        flat = bags_of(ids.flat_values, None)
        return flat._replace(
            axes=ids.shape.as_list(),
            arrange=lambda *each: ids.with_flat_values(flat.arrange(*each)),
        )
    is_dense = not isinstance(ids, tf.RaggedTensor | tf.SparseTensor)
    given = _integers(ids) if is_dense else ids
    if given.shape.rank is None:
        raise UsageError("the number of axes of the ids must be known: use tf.ensure_shape")
    check_axes(given.shape.rank, combiner, is_dense)
    axes = given.shape.as_list()[: -1 if combiner else None]
    if isinstance(given, tf.SparseTensor):
        given = _as_ragged(given)
    if is_dense:
        values, shape = tf.reshape(given, [-1]), tf.shape(given, tf.int64)
        shape, each = (shape[:-1], shape[-1]) if combiner else (shape, 1)
        offsets = tf.range(tf.reduce_prod(shape) + 1) * each
    else:
        values, offsets = _integers(given.values), _integers(given.row_splits)
        shape = tf.shape(offsets, tf.int64) - 1

    def arrange(outputs: tf.Tensor, width: int) -> tf.Tensor:
        arranged = tf.reshape(outputs, tf.concat([shape, [width]], 0))
        return tf.ensure_shape(arranged, [*axes, width])

    return Bags(values, offsets, axes, arrange)


def backing(variable: Any) -> Any:
    """The tf.Variable inside one of Keras 3."""
    return variable.value if IS_KERAS_3 and isinstance(variable, keras.Variable) else variable


def pool(table: Any, rows: tf.Tensor, bags: tf.Tensor, sizes: tf.Tensor, mean: bool) -> tf.Tensor:
    """The sum or mean of each bag, where `rows[i]` lies in `bags[i]`. An empty one gives zeros.

    The gradient lists each row once, or else Keras 3's optimizers would square its parts.
    """
    distinct, positions = tf.unique(rows)
    vectors = tf.gather(table, distinct)
    sums = tf.sparse.segment_sum(vectors, positions, bags, num_segments=tf.size(sizes))
    return _divided(sums, sizes) if mean else sums


def _divided(sums: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    return sums / tf.cast(tf.maximum(sizes, 1), sums.dtype)[:, None]


def pool_bags(
    table: Any, rows: tf.Tensor, sizes: tf.Tensor, mean: bool, has_foreign_rows: bool = False
) -> tf.Tensor:
    """`pool` for bags that lie end to end. Foreign rows, outside the table, count as zeros."""
    # A running count of the bags that have ended. XLA would make a search quadratic.
    count = tf.size(rows)
    bags = tf.cumsum(_histogram(tf.cumsum(sizes), count + 1))[:count]
    is_own = (rows >= 0) & (rows < table.shape[0]) if has_foreign_rows else None
    if is_compiling():
        sums = _sum_in_fixed_shapes(table, rows, bags, tf.size(sizes), is_own)
        return _divided(sums, sizes) if mean else sums
    if is_own is not None:
        rows, bags = rows[is_own], bags[is_own]
    return pool(table, rows, bags, sizes, mean)


def _sum_in_fixed_shapes(
    table: Any, rows: tf.Tensor, bags: tf.Tensor, count: tf.Tensor, is_own: tf.Tensor | None
) -> tf.Tensor:
    """The gradient lists each row once, and is then filled up with zeros for one of them."""
    if is_own is not None:
        rows = tf.where(is_own, rows, tf.reduce_max(tf.where(is_own, rows, tf.zeros_like(rows))))
        bags = tf.where(is_own, bags, -1)  # Sums leave that segment out.
    order = tf.argsort(rows)
    rows, bags = tf.gather(rows, order), tf.gather(bags, order)
    is_new = rows != tf.pad(rows, [[1, 0]], constant_values=-1)[:-1]
    positions = tf.cumsum(tf.cast(is_new, tf.int32)) - 1
    distinct = tf.math.unsorted_segment_max(rows, positions, tf.size(rows))

    def repeat(vectors: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        """As `tf.gather`, whose gradient would be sparse."""
        return tf.gather(vectors, positions), lambda parts: tf.math.unsorted_segment_sum(
            parts, positions, tf.size(rows)
        )

    vectors = tf.gather(table, tf.maximum(distinct, tf.reduce_min(rows)))
    return tf.math.unsorted_segment_sum(tf.custom_gradient(repeat)(vectors), bags, count)


def _checked(ids: tf.Tensor, rows: int | None) -> tf.Tensor:
    """Of the kernels for `tf.gather`, only the CPU's raises: XLA's clamps, a GPU's gives zeros."""
    if rows is None or not (is_compiling() or _devices.has_accelerator()):
        return ids
    message = f"the table has the rows 0 to {rows - 1}, but the ids go from"
    lowest, highest = range_of(ids)
    if not is_compiling():
        check = tf.Assert((lowest >= 0) & (highest < rows), [message, lowest, "to", highest])
        with tf.control_dependencies([check]):
            return tf.identity(ids)

    def check_on_host(read: ReadOperand) -> None:  # XLA drops assertions.
        lowest, highest = read(0, np.int64, 0, 2)
        if lowest < 0 or highest >= rows:
            raise UsageError(f"{message} {lowest} to {highest}")

    call_host(local_site("Embedding"), check_on_host, [tf.stack([lowest, highest])])
    return ids


@no_autograph
def embedding_lookup(param: Any, ids: Any, combiner: str | None = None) -> Any:
    """`Embedding` as a function of the table `param`."""
    bags = bags_of(ids, check_combiner(combiner))
    sizes = bags.offsets[1:] - bags.offsets[:-1]
    rows = _checked(bags.ids, param.shape[0])
    if is_compiling():
        pooled = pool_bags(backing(param), rows, sizes, mean=combiner == "mean")
    else:
        numbers = tf.ragged.row_splits_to_segment_ids(bags.offsets)
        pooled = pool(backing(param), rows, numbers, sizes, mean=combiner == "mean")
    return bags.arrange(pooled, param.shape[1])


def run_on_host(
    layer: Any, function: Callable[..., Any], inputs: Sequence[Any], dtypes: Sequence[Any]
) -> list[tf.Tensor]:
    """Calls `function` on arrays whenever the graph runs, in program order."""
    name = type(layer).__name__
    if is_compiling():
        raise refusal(name, "it runs on the host")
    if in_save_context():
        raise NotImplementedError(f"a SavedModel cannot hold a {name}, which runs in Python")
    with tf.device("CPU:0"):
        return list(tf.nest.flatten(tf.numpy_function(function, inputs, dtypes, name=name)))


def unconverted(call: Callable[..., Any]) -> Callable[..., Any]:
    """`no_autograph` for a layer's `call`, whose signature tells Keras what to pass."""
    wrapper: Any = no_autograph(call)
    wrapper.__signature__ = inspect.signature(call)
    return cast(Callable[..., Any], wrapper)


class Layer(keras.layers.Layer):  # type: ignore[misc]
    """One that takes ids, which must keep their type. XLA compiles it only when told to."""

    built: bool

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.supports_jit = not _compat.COMPILED_EMBEDDING.missing

    def add_table(self, name: str, shape: tuple[int, int], **options: Any) -> Any:
        """Mixed precision casts the rows that are looked up, and not the table."""
        options["autocast" if IS_KERAS_3 else "experimental_autocast"] = False
        return self.add_weight(name=name, shape=shape, **options)


class Embedding(Layer):
    """Without a combiner it appends an axis to the ids; "sum" and "mean" pool their last.

    The ids may be dense, ragged or sparse. `use_custom_kernel` makes no difference.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        activity_regularizer: Any = None,
        embeddings_constraint: Any = None,
        combiner: str | None = None,
        use_custom_kernel: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.input_dim = whole_number("input_dim", input_dim, 1)
        self.output_dim = whole_number("output_dim", output_dim, 1)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)
        self.combiner = check_combiner(combiner)

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            self.embeddings = self.add_table(
                "embeddings",
                (self.input_dim, self.output_dim),
                initializer=self.embeddings_initializer,
                regularizer=self.embeddings_regularizer,
                constraint=self.embeddings_constraint,
            )
        self.built = True

    @unconverted
    def call(self, inputs: Any) -> Any:
        return tf.cast(embedding_lookup(self.embeddings, inputs, self.combiner), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "activity_regularizer": keras.regularizers.serialize(self.activity_regularizer),
            "embeddings_constraint": keras.constraints.serialize(self.embeddings_constraint),
            "combiner": self.combiner,
        }


class _Checkpointed(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Puts a vocabulary into a `tf.train.Checkpoint`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def serialize(self) -> bytes:
        return self.vocabulary.keys().astype("<i8").tobytes()

    def deserialize(self, string_value: bytes) -> None:
        self.vocabulary.restore(np.frombuffer(string_value, "<i8"))


def _is_in_input_pipeline() -> bool:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


class IntegerLookup(Layer):
    """Numbers keys from 1 to `max_tokens` as the job first meets them. Later ones get 0.

    All ranks call it together, unless it is not `shared`. That is the default only beside a
    layer with `dp_input=False`. The vocabulary is in host memory, whatever `use_gpu`.
    """

    def __init__(
        self, max_tokens: int, use_gpu: bool = True, *, shared: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._vocabulary = Vocabulary(whole_number("max_tokens", max_tokens, 1), shared=shared)
        self._checkpointed = _Checkpointed(self._vocabulary)
        self.supports_jit = False
        self.built = True

    @unconverted
    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, tf.RaggedTensor | tf.SparseTensor):
            return inputs.with_values(self.call(inputs.values))
        if _is_in_input_pipeline() and self._vocabulary.is_shared():
            raise UsageError(
                "the ranks share an IntegerLookup's keys in each call, which the threads of "
                "tf.data cannot keep in step: call it in the model"
            )
        keys = _integers(inputs)
        (indices,) = run_on_host(self, self._vocabulary.look_up, [keys], [tf.int64])
        return tf.ensure_shape(indices, keys.shape)

    def get_vocabulary(self) -> list[int]:
        """-1, and then the keys by index."""
        return [-1, *self._vocabulary.keys().tolist()]

    def get_config(self) -> dict[str, Any]:
        own = {"max_tokens": self._vocabulary.max_tokens, "shared": self._vocabulary.shared}
        return {**super().get_config(), **own}

    def save_own_variables(self, store: Any) -> None:
        store["keys"] = self._vocabulary.keys()

    def load_own_variables(self, store: Any) -> None:
        self._vocabulary.restore(np.asarray(store["keys"]))


def _keep_out_of_automatic_compiling() -> None:
    """On a GPU, Keras 3 compiles whatever it can. But ragged ids and unequal batches would fail."""
    resolve = keras.Model._resolve_auto_jit_compile

    def unless_it_takes_ids(model: Any) -> Any:
        return not any(isinstance(x, Layer) for x in model._flatten_layers()) and resolve(model)

    keras.Model._resolve_auto_jit_compile = unless_it_takes_ids


if IS_KERAS_3 and not _compat.COMPILED_EMBEDDING.missing:
    _keep_out_of_automatic_compiling()
for _each in (Embedding, IntegerLookup):
    keras.utils.register_keras_serializable("roundel")(_each)

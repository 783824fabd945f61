"""Combines the ranks' gradients: the part that the tape and the Keras optimizer share."""

import itertools
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from roundel._core.gradient_plan import GradientPlan, fill_buckets
from roundel.basics import Sum
from roundel.errors import UsageError
from roundel.tensorflow._buckets import can_pair_by_name, reduce_buckets, tensors_of
from roundel.tensorflow._compiled import is_compiling
from roundel.tensorflow._devices import is_home_on_gpu
from roundel.tensorflow._ops import Address, no_autograph
from roundel.tensorflow._replica_watch import ReplicaWatch
from roundel.tensorflow.collectives import allreduce, allreduce_at
from roundel.tensorflow.compression import wire_format

_RECEIPT = "_roundel_receipt"

#: By id, the variables of sharded embedding layers that belong to this rank alone.
embedding_shards: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()

_ADVICE_FOR_GRAPHS = (
    "The ranks' gradients must have the same shapes and types. In a tf.function, a gradient that "
    "is None or sparse on one rank must be so on all: branch with tf.cond and not in Python, or "
    'pass unconnected_gradients="zero" and sparse_as_dense=True'
)


class Receipt(NamedTuple):
    reducer: "GradientReducer"
    gradient: "weakref.ref[Any]"


def receipt_on(source: Any) -> Receipt | None:
    """Who last reduced a gradient for this variable, and to what."""
    return None if isinstance(source, tf.Tensor) else vars(_backing(source)).get(_RECEIPT)


def _backing(source: Any) -> Any:
    """The tf.Variable inside a Keras variable."""
    return source if isinstance(source, tf.Variable | tf.Tensor) else source.value


def _map_values(gradient: Any, function: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(gradient)


def _merge_repeated_rows(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    rows, positions = tf.unique(slices.indices)
    values = tf.math.unsorted_segment_sum(slices.values, positions, tf.size(rows))
    return tf.IndexedSlices(values, rows, slices.dense_shape)


def _no_rows(source: Any) -> tf.IndexedSlices:
    values = tf.zeros([0, *source.shape[1:]], source.dtype)
    return tf.IndexedSlices(values, tf.zeros([0], tf.int64), tf.constant(list(source.shape)))


def _guard(facts: object) -> tf.Tensor:
    """An empty tensor whose shape stands for `facts`. Ranks that differ in those get a mismatch."""
    return tf.zeros([0, zlib.crc32(repr(facts).encode()) >> 1])


def _bytes_of(source: Any) -> int:
    """Nothing for a tensor, whose shape a graph need not know."""
    variable = _backing(source)
    if isinstance(variable, tf.Tensor):
        return 0
    return int((variable.shape.num_elements() or 0) * variable.dtype.size)


class GradientReducer(GradientPlan):
    def __post_init__(self) -> None:
        wire_format(self.compression)
        super().__post_init__()

    def _is_source(self, candidate: Any) -> bool:
        return self._is_variable(candidate) or isinstance(candidate, tf.Tensor)

    def _identity(self, source: Any) -> int:
        return id(_backing(source))

    def which_are_local(self, sources: Sequence[Any]) -> list[bool]:
        are_local = super().which_are_local(sources)
        if shards := set(map(self._identity, embedding_shards.values())):
            shared = (each for each, own in zip(sources, are_local, strict=True) if not own)
            if not shards.isdisjoint(map(self._identity, shared)):
                raise UsageError(
                    "this would average different ranks' embedding shards; wrap the optimizer or "
                    "tape with those of roundel.tensorflow.embedding"
                )
        return are_local

    @no_autograph
    def reduce(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """Leaves a receipt on each variable, by which an optimizer knows not to reduce again."""
        results = self.reduce_without_receipts(gradients, sources)
        if self.member_count() > 1:
            for result, source in zip(results, sources, strict=True):
                if result is not None and not isinstance(source, tf.Tensor):
                    vars(_backing(source))[_RECEIPT] = Receipt(self, weakref.ref(result))
        return results

    @no_autograph
    def reduce_without_receipts(
        self, gradients: Sequence[Any], sources: Sequence[Any]
    ) -> list[Any]:
        if self.member_count() == 1:
            return list(gradients)
        watch = ReplicaWatch(self.process_set, self.replicated(sources, sources))
        if is_compiling():
            # XLA would copy the variables, unless their update depends on this reading of them.
            watch.count_step(self.passes_per_step)
            return self._reduce(gradients, sources)
        results = self._reduce(gradients, sources)
        watch.count_step(self.passes_per_step, tensors_of([r for r in results if r is not None]))
        return results

    def _reduce(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        try:
            return self._reduce_alike(gradients, sources)
        except tf.errors.FailedPreconditionError:
            # Only an eager call gets here, and then on every rank. Sorting things out after the
            # mismatch costs the usual step nothing.
            alike = self._make_alike(gradients, sources)
            if alike is None:
                raise
        return self._reduce_alike(alike, sources)

    def _make_alike(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any] | None:
        """Gives each gradient the fullest form that it has on any rank: dense, sparse or None.

        Returns None if the ranks differ in something else.
        """
        results = list(gradients)
        shared = self.replicated(sources, range(len(sources)))
        own = [[results[i] is not None, isinstance(results[i], tf.IndexedSlices)] for i in shared]
        # The last row counts the ranks that have not joined.
        *counts, (active, _) = allreduce(
            tf.cast([*own, [True, True]], tf.int32),
            op=Sum,
            name="roundel.gradient_forms",
            process_set=self.process_set,
            ignore_name_scope=True,
        ).numpy()
        if all(count in (0, active) for pair in counts for count in pair):
            return None
        for index, (present, sparse) in zip(shared, counts, strict=True):
            if present == 0:
                continue
            gradient, source = results[index], sources[index]
            if sparse == present:
                gradient = _no_rows(source) if gradient is None else gradient
                rows = tf.cast(gradient.indices, tf.int64)
                results[index] = tf.IndexedSlices(gradient.values, rows, gradient.dense_shape)
            elif gradient is None:
                results[index] = tf.zeros(source.shape, source.dtype)
            else:
                results[index] = tf.convert_to_tensor(gradient)
        return results

    def _reduce_alike(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """Raises on all ranks unless each gradient has the same form on all."""
        results = list(gradients)
        members = self.member_count()
        shared, not_dense = [], []
        for index, is_local in enumerate(self.which_are_local(sources)):
            if results[index] is None:
                not_dense += [] if is_local else [(index, "none")]
            elif not is_local:
                shared.append(index)
                results[index] = self._for_sending(results[index], sources[index])
                if isinstance(results[index], tf.IndexedSlices):
                    not_dense.append((index, "sparse"))
            elif self.scale_local_gradients:
                results[index] = _map_values(results[index], lambda values: values / members)

        buckets = self._buckets(sources)
        if len(buckets) > 1:
            reduced = self._reduce_buckets(buckets, {i: results[i] for i in shared}, not_dense)
        else:
            reduced = {}
            # Ranks whose dense gradients belong to different variables must not pair them up.
            guard = [_guard(not_dense)] if not_dense else []
            # The last layers come first, because the backward pass finishes them first.
            for group in reversed(self._partition(shared, sources) or [[]]):
                gradients = self._allreduce(self._address(), [results[i] for i in group] + guard)
                reduced.update(zip(group, gradients, strict=False))
                guard = []
        for index, gradient in reduced.items():
            # Keras 3's optimizers would square a row's parts one by one, and so depend on how the
            # batch was dealt among the ranks.
            sparse = isinstance(gradient, tf.IndexedSlices)
            results[index] = _merge_repeated_rows(gradient) if sparse else gradient
        return results

    def _buckets(self, sources: Sequence[Any]) -> list[list[int]]:
        """The last layers first, and nothing where overlap cannot pay. No gradient has a say."""
        # A user's compressor may communicate, which the backward pass must not be made to wait for.
        custom = wire_format(self.compression) is None
        if self.process_set.group.hosts == 1 or custom or not can_pair_by_name():
            return []
        if is_home_on_gpu():  # A collective would wait for all of the pass that has been queued.
            return []
        shared = self.replicated(sources, range(len(sources)))
        if self.groups is not None:
            return self._partition(shared, sources)[::-1]
        return fill_buckets({index: _bytes_of(sources[index]) for index in reversed(shared)})

    def _reduce_buckets(
        self, buckets: list[list[int]], gradients: dict[int, Any], not_dense: object
    ) -> dict[int, Any]:
        """Sparse gradients travel with the last bucket, which follows the backward pass."""
        dense = {i for i, each in gradients.items() if not isinstance(each, tf.IndexedSlices)}
        early = [[index for index in bucket if index in dense] for bucket in buckets[:-1]]
        late = sorted(gradients.keys() - itertools.chain.from_iterable(early))
        factor = self.gradient_predivide_factor
        reduced_early, reduced_late = reduce_buckets(
            self._address(),
            [[tf.convert_to_tensor(gradients[i]) for i in each] or [_guard(())] for each in early],
            [*(gradients[index] for index in late), _guard((not_dense, buckets))],
            self._allreduce,
            reduce_op=self.op,
            prescale=1 / factor,
            postscale=factor,
            compression=wire_format(self.compression),
        )
        reduced: dict[int, Any] = {}
        for pair in zip([*early, late], [*reduced_early, reduced_late], strict=True):
            reduced.update(zip(*pair, strict=False))
        return reduced

    @no_autograph
    def spread_overflow(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """Makes reduced gradients non-finite on all ranks if a local one is so on any rank."""
        is_local = self.which_are_local(sources)
        if self.member_count() == 1 or not (self._local_sources or self._local_layers):
            return list(gradients)
        zero_or_nan = tf.zeros(())
        for gradient, local in zip(gradients, is_local, strict=True):
            if local and gradient is not None:
                values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
                finite = tf.reduce_all(tf.math.is_finite(values))
                zero_or_nan += tf.where(finite, 0.0, float("nan"))
        zero_or_nan = allreduce(zero_or_nan, op=Sum, process_set=self.process_set)
        return [
            None if each is None else _map_values(each, lambda x: x + tf.cast(zero_or_nan, x.dtype))
            for each in gradients
        ]

    def _for_sending(self, gradient: Any, source: Any) -> Any:
        if is_compiling():
            # XLA fixes all shapes, while the number of sparse rows differs by rank and by step.
            gradient = tf.convert_to_tensor(gradient)
            gradient.set_shape(source.shape)
        elif self.sparse_as_dense:
            gradient = tf.convert_to_tensor(gradient)
        elif isinstance(gradient, tf.IndexedSlices):
            gradient = _merge_repeated_rows(gradient)
        return gradient

    def _address(self) -> Address:
        advice = "" if tf.executing_eagerly() else _ADVICE_FOR_GRAPHS
        return replace(Address.of(self.process_set), advice=advice)

    def _allreduce(self, address: Address, gradients: list[Any]) -> list[Any]:
        def run(tensors: list[Any], factor: float) -> list[Any]:
            return allreduce_at(
                address,
                tensors,
                device_dense=self.device_dense,
                device_sparse=self.device_sparse,
                compression=self.compression,
                op=self.op,
                prescale_factor=1 / factor,
                postscale_factor=factor,
            )

        if self.gradient_predivide_factor == 1:
            return run(gradients, 1.0)
        # Sparse gradients are gathered and never summed, so they need no more range.
        sparse = [isinstance(gradient, tf.IndexedSlices) for gradient in gradients]
        results = {
            kind: iter(run([g for g, s in zip(gradients, sparse, strict=True) if s == kind], scale))
            for kind, scale in ((False, self.gradient_predivide_factor), (True, 1.0))
        }
        return [next(results[kind]) for kind in sparse]

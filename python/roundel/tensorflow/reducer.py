"""Combines the ranks' gradients: the part that the tape and the Keras optimizer share."""

import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from roundel.basics import Average, ProcessSet, Sum, global_process_set, size
from roundel.errors import UsageError
from roundel.tensorflow._compiled import is_compiling
from roundel.tensorflow._ops import Address, no_autograph
from roundel.tensorflow.collectives import allreduce, allreduce_at
from roundel.tensorflow.compression import Compression, wire_format

Groups = int | Sequence[Sequence[Any]] | None

_ADVICE_FOR_GRAPHS = (
    "The ranks' gradients must have the same shapes and types. In a tf.function, a gradient that "
    "is None or sparse on one rank must be so on all: branch with tf.cond and not in Python, or "
    'pass unconnected_gradients="zero" and sparse_as_dense=True'
)


def _identity(source: Any) -> int:
    """The same for a Keras variable and the tf.Variable inside it. Names are not unique."""
    return id(source if isinstance(source, tf.Variable | tf.Tensor) else source.value)


def _is_variable(candidate: Any) -> bool:
    return hasattr(candidate, "assign")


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


def resolve_groups(num_groups: int, groups: Groups) -> Groups:
    if num_groups != 0:
        warnings.warn("num_groups is deprecated: use groups", DeprecationWarning, stacklevel=3)
    return num_groups if groups is None and num_groups != 0 else groups


@dataclass
class GradientReducer:
    device_dense: str = ""
    device_sparse: str = ""
    compression: Any = Compression.none
    sparse_as_dense: bool = False
    op: int = Average
    gradient_predivide_factor: float = 1.0
    groups: Groups = None
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True
    _local_sources: list[Any] = field(default_factory=list, init=False)
    _local_layers: list[Any] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        wire_format(self.compression)
        if self.gradient_predivide_factor != 1 and self.op != Average:
            raise UsageError("gradient_predivide_factor needs op=Average")
        if not self.gradient_predivide_factor > 0:
            raise UsageError(
                f"gradient_predivide_factor must be positive, not {self.gradient_predivide_factor}"
            )
        if isinstance(self.groups, int):
            valid = self.groups > 0
        else:
            valid = self.groups is None or (
                isinstance(self.groups, list | tuple)
                and all(isinstance(group, list | tuple) for group in self.groups)
                and all(_is_variable(member) for group in self.groups for member in group)
            )
        if not valid:
            raise UsageError(
                f"groups must be a positive number or lists of variables, not {self.groups!r}"
            )

    def add_local_source(self, source: Any) -> None:
        if not (_is_variable(source) or isinstance(source, tf.Tensor)):
            raise UsageError(f"expected a variable, not a {type(source).__name__}")
        self._local_sources.append(source)

    def add_local_layers(self, layers: Any) -> None:
        """Takes None, a layer or a list of layers. They need not be built yet."""
        if layers is None:
            return
        for layer in layers if isinstance(layers, list | tuple) else [layers]:
            if not hasattr(layer, "trainable_weights"):
                raise UsageError(f"local_layers must hold layers, not a {type(layer).__name__}")
            self._local_layers.append(layer)

    def which_are_local(self, sources: Sequence[Any]) -> list[bool]:
        weights = [weight for layer in self._local_layers for weight in layer.trainable_weights]
        local = {_identity(source) for source in self._local_sources + weights}
        return [_identity(source) in local for source in sources]

    def member_count(self) -> int:
        """The number of ranks that this one reduces with, itself included."""
        size()  # Raises before init.
        members = self.process_set.size()
        if members is None:
            raise UsageError(f"{self.process_set} is not registered: pass it to add_process_set")
        return members if self.process_set.included() else 1

    @no_autograph
    def reduce(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        if self.member_count() == 1:
            return list(gradients)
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
        shared = [i for i, is_local in enumerate(self.which_are_local(sources)) if not is_local]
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

        # Ranks whose dense gradients belong to different variables must not pair them up. An empty
        # tensor whose shape stands for the others makes that a mismatch, at no cost.
        guard = [tf.zeros([0, zlib.crc32(repr(not_dense).encode()) >> 1])] if not_dense else []
        # The last layers come first, because the backward pass finishes them first.
        for group in reversed(self._partition(shared, sources) or [[]]):
            reduced = self._allreduce([results[index] for index in group] + guard)
            for index, gradient in zip(group, reduced, strict=False):
                # Keras 3's optimizers would square a row's parts one by one, and so depend on how
                # the batch was dealt among the ranks.
                sparse = isinstance(gradient, tf.IndexedSlices)
                results[index] = _merge_repeated_rows(gradient) if sparse else gradient
            guard = []
        return results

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

    def _partition(self, indices: list[int], sources: Sequence[Any]) -> list[list[int]]:
        if self.groups is None:
            groups = [indices]
        elif isinstance(self.groups, int):
            length, longer = divmod(len(indices), self.groups)
            starts = [i * length + min(i, longer) for i in range(self.groups + 1)]
            groups = [indices[starts[i] : starts[i + 1]] for i in range(self.groups)]
        else:
            number = {_identity(each): i for i, group in enumerate(self.groups) for each in group}
            groups = [[] for _ in range(len(self.groups) + 1)]  # The last holds the unlisted.
            for index in indices:
                groups[number.get(_identity(sources[index]), -1)].append(index)
        return [group for group in groups if group]

    def _allreduce(self, gradients: list[Any]) -> list[Any]:
        advice = "" if tf.executing_eagerly() else _ADVICE_FOR_GRAPHS
        address = replace(Address.of(self.process_set), advice=advice)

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

"""Combines the ranks' gradients on the back ends where they are all dense: PyTorch and JAX."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from roundel.basics import Max, ProcessSet, size
from roundel.errors import UsageError
from roundel.keras._version import keras


@dataclass
class DenseReducer:
    """Has the methods of `roundel.tensorflow.reducer.GradientReducer`, in `keras.ops`."""

    #: `roundel.torch` or `roundel.jax`.
    collectives: ClassVar[Any]

    device_dense: str
    device_sparse: str
    compression: Any
    sparse_as_dense: bool
    op: int
    gradient_predivide_factor: float
    groups: Any
    process_set: ProcessSet
    scale_local_gradients: bool
    _local_sources: list[Any] = field(default_factory=list, init=False)
    _local_layers: list[Any] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.device_dense or self.device_sparse:
            raise UsageError("device_dense and device_sparse need Keras' TensorFlow back end")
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
                and all(isinstance(each, keras.Variable) for group in self.groups for each in group)
            )
        if not valid:
            raise UsageError(
                f"groups must be a positive number or lists of variables, not {self.groups!r}"
            )

    def add_local_source(self, source: Any) -> None:
        if not isinstance(source, keras.Variable):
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
        local = {id(source) for source in self._local_sources + weights}
        return [id(source) in local for source in sources]

    def member_count(self) -> int:
        """The number of ranks that this one reduces with, itself included."""
        size()  # Raises before init.
        members = self.process_set.size()
        if members is None:
            raise UsageError(f"{self.process_set} is not registered: pass it to add_process_set")
        return members if self.process_set.included() else 1

    def _for_sending(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        """The shared gradients in the form that all ranks send, or None where none sends one."""
        return gradients

    def reduce_for_update(
        self, gradients: Sequence[Any], sources: Sequence[Any], as_given: Sequence[Any]
    ) -> list[Any]:
        results = list(gradients)
        members = self.member_count()
        if members == 1:
            return results

        shared = []
        for index, is_local in enumerate(self.which_are_local(sources)):
            if not is_local:
                shared.append(index)
            elif self.scale_local_gradients and results[index] is not None:
                results[index] = results[index] / members
        sent = self._for_sending([results[i] for i in shared], [sources[i] for i in shared])
        present = {i: each for i, each in zip(shared, sent, strict=True) if each is not None}
        factor = self.gradient_predivide_factor
        for group in self._partition(list(present), sources):
            reduced = self.collectives.grouped_allreduce(
                [present[index] for index in group],
                compression=self.compression,
                op=self.op,
                prescale_factor=1 / factor,
                postscale_factor=factor,
                process_set=self.process_set,
            )
            for index, gradient in zip(group, reduced, strict=True):
                results[index] = gradient
        return results

    def spread_overflow(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """Makes reduced gradients non-finite on all ranks if a local one is so on any rank."""
        is_local = self.which_are_local(sources)
        if self.member_count() == 1 or not any(is_local):
            return list(gradients)
        ops = keras.ops
        overflow = ops.zeros(())
        for gradient, local in zip(gradients, is_local, strict=True):
            if local and gradient is not None:
                overflow = ops.where(ops.all(ops.isfinite(gradient)), overflow, 1.0)
        overflow = self.collectives.allreduce(overflow, op=Max, process_set=self.process_set)
        zero_or_nan = ops.where(overflow > 0, float("nan"), 0.0)
        return [None if g is None else g + ops.cast(zero_or_nan, g.dtype) for g in gradients]

    def _partition(self, indices: list[int], sources: Sequence[Any]) -> list[list[int]]:
        if self.groups is None:
            groups = [indices]
        elif isinstance(self.groups, int):
            length, longer = divmod(len(indices), self.groups)
            starts = [i * length + min(i, longer) for i in range(self.groups + 1)]
            groups = [indices[starts[i] : starts[i + 1]] for i in range(self.groups)]
        else:
            number = {id(each): i for i, group in enumerate(self.groups) for each in group}
            groups = [[] for _ in range(len(self.groups) + 1)]  # The last holds the unlisted.
            for index in indices:
                groups[number.get(id(sources[index]), -1)].append(index)
        return [group for group in groups if group]

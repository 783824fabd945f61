"""Combines the ranks' gradients on the back ends where they are all dense: PyTorch and JAX."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from roundel._core.gradient_plan import GradientPlan
from roundel.basics import Max
from roundel.errors import UsageError
from roundel.keras._version import BACKEND, keras

if TYPE_CHECKING or BACKEND == "torch":
    from roundel.torch.replica_watch import ReplicaWatch
else:
    from roundel.jax._replica_watch import ReplicaWatch


class DenseReducer(GradientPlan):
    """Has the methods of `roundel.tensorflow.reducer.GradientReducer`, in `keras.ops`."""

    #: `roundel.torch` or `roundel.jax`.
    collectives: ClassVar[Any]

    def __post_init__(self) -> None:
        if self.device_dense or self.device_sparse:
            raise UsageError("device_dense and device_sparse need Keras' TensorFlow back end")
        super().__post_init__()
        self._watch = ReplicaWatch(self.process_set)

    def _for_sending(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        """The shared gradients in the form that all ranks send, or None where none sends one."""
        return gradients

    def reduce_for_update(
        self,
        gradients: Sequence[Any],
        sources: Sequence[Any],
        as_given: Sequence[Any],
        values: Sequence[Any],
    ) -> list[Any]:
        """`values` are those of the `sources`, which hold none while an update is stateless."""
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
        # First, because XLA would copy the weights unless their update depends on this.
        self._watch.count_step(*self._named(sources, values), self.passes_per_step)
        reduced = self._reduce_shared([results[i] for i in shared], [sources[i] for i in shared])
        for index, gradient in zip(shared, reduced, strict=True):
            results[index] = gradient
        return results

    def compare_replicas(self, sources: Sequence[Any]) -> None:
        """Raises on all members if the variables that the optimizer trains have drifted apart."""
        self._watch.compare(*self._named(sources, [each.value for each in sources]))

    def _named(
        self, sources: Sequence[Any], values: Sequence[Any]
    ) -> tuple[list[Any], dict[int, str]]:
        pairs = self.replicated(sources, list(zip(values, sources, strict=True)))
        return [value for value, _ in pairs], {id(value): source.path for value, source in pairs}

    def _reduce_shared(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        results = self._for_sending(gradients, sources)
        present = {index: each for index, each in enumerate(results) if each is not None}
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

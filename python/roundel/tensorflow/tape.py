"""Gradient tapes whose gradients are reduced over the ranks."""

import functools
from typing import Any

import tensorflow as tf

from roundel._core.gradient_plan import Groups, resolve_groups
from roundel.basics import Average, ProcessSet, global_process_set
from roundel.errors import UsageError
from roundel.tensorflow._ops import no_autograph
from roundel.tensorflow.compression import Compression
from roundel.tensorflow.reducer import GradientReducer

_Pairs = list[tuple[Any, Any]]


class _DistributedTape:
    """Mixed into the class of the wrapped tape."""

    _plain: tf.GradientTape
    _reducer: GradientReducer

    def register_local_source(self, source: Any) -> None:
        """Keeps the gradient of `source` on this rank."""
        self._reducer.add_local_source(source)

    @no_autograph
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        *,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Like `tf.GradientTape.gradient`, reduced over the ranks.

        Gradients pair by position, so they are independent of names whatever `use_generic_names`.
        """
        flat = tf.nest.flatten(sources)
        local = self._plain.gradient(target, flat, output_gradients, unconnected_gradients)
        reduced = tf.nest.pack_sequence_as(sources, self._reducer.reduce(local, flat))
        return list(reduced) if type(sources) is tuple else reduced

    @no_autograph
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[_Pairs, _Pairs]:
        """Returns the (variable, gradient) pairs of the local sources, then those of the rest."""
        flat = tf.nest.flatten(sources)
        gradients = self.gradient(target, flat, output_gradients, use_generic_names)
        pairs: dict[bool, _Pairs] = {True: [], False: []}
        for index, is_local in enumerate(self._reducer.which_are_local(flat)):
            pairs[is_local].append((flat[index], gradients[index]))
        return pairs[True], pairs[False]


@functools.cache
def _distributed_class(base: type) -> type:
    # As slots, the wrapper's own attributes stay out of the dictionary that it shares.
    return type(base.__name__, (_DistributedTape, base), {"__slots__": ("_plain", "_reducer")})


@no_autograph
def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wraps a tape, before or after it records, so that `gradient` reduces over the ranks."""
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"expected a tf.GradientTape, not a {type(gradtape).__name__}")
    if isinstance(gradtape, _DistributedTape):
        raise UsageError("this tape is already distributed, and would reduce twice")
    base: type = type(gradtape)
    tape: Any = object.__new__(_distributed_class(base))
    tape.__dict__ = gradtape.__dict__  # One recording, whichever of the two is entered.
    tape._plain = gradtape
    tape._reducer = GradientReducer(
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        resolve_groups(num_groups, groups),
        process_set,
        scale_local_gradients,
    )
    return tape


@no_autograph
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedGradientTape` that keeps the gradients of `local_layers` on this rank."""
    tape = DistributedGradientTape(
        gradtape,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        process_set,
        scale_local_gradients,
    )
    tape._reducer.add_local_layers(local_layers)
    return tape

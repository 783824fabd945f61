"""Keras optimizers that reduce their gradients over the ranks."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from roundel.basics import Average, ProcessSet, Sum, global_process_set
from roundel.errors import UsageError
from roundel.keras._backend import Compression, GradientReducer, Groups, resolve_groups
from roundel.keras._reduction import Reduction


def DistributedOptimizer(
    optimizer: keras.optimizers.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> keras.optimizers.Optimizer:
    """Makes `optimizer` reduce gradients over the ranks before it clips and applies them.

    Returns the same object, with its state, and a new method `register_local_var(variable)`.
    Wrapping it again replaces these options.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise UsageError(f"expected a Keras 3 optimizer, not {optimizer!r}")
    if op not in (Average, Sum):
        raise UsageError("a Keras optimizer takes op=Average or op=Sum")
    reducer = GradientReducer(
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
    Reduction(reducer, backward_passes_per_step, average_aggregated_gradients).attach(optimizer)
    if name is not None:
        optimizer.name = name
    return optimizer


def PartialDistributedOptimizer(
    optimizer: keras.optimizers.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> keras.optimizers.Optimizer:
    """A `DistributedOptimizer` that keeps the gradients of `local_layers` on this rank."""
    DistributedOptimizer(
        optimizer,
        name,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        gradient_predivide_factor,
        op,
        backward_passes_per_step,
        average_aggregated_gradients,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    reduction = Reduction.of(optimizer)
    assert reduction is not None
    reduction.reducer.add_local_layers(local_layers)
    return optimizer


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> keras.Model:
    """Loads a model, and makes its optimizer, with the saved state, a `DistributedOptimizer`."""
    if legacy_opts:
        raise UsageError("legacy_opts asks for Keras 2 optimizers, which Keras 3 does not have")
    objects = {cls.__name__: cls for cls in custom_optimizers or ()} | dict(custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    return model

"""Keras optimizers that reduce their gradients over the ranks."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from roundel._core.gradient_plan import Groups, resolve_groups
from roundel.basics import Average, ProcessSet, Sum, global_process_set
from roundel.errors import UsageError
from roundel.keras._backend import backend, dialect
from roundel.keras._checkpoint_parts import load_own_part
from roundel.keras._reduction import Reduction, unscaled
from roundel.keras._version import IS_KERAS_3, keras

__all__ = ["Compression", "DistributedOptimizer", "PartialDistributedOptimizer", "load_model"]

Compression = backend.collectives.Compression


def _check_is_optimizer(optimizer: Any) -> None:
    if isinstance(optimizer, dialect.OPTIMIZERS):
        return
    message = f"expected a Keras {3 if IS_KERAS_3 else 2} optimizer, not {optimizer!r}"
    packages = {each.__module__.partition(".")[0] for each in type(optimizer).__mro__}
    if packages & {"keras", "tf_keras"} - {keras.__name__}:
        message += "; Roundel uses tf_keras if TF_USE_LEGACY_KERAS=1 is set, and keras if it is not"
    raise UsageError(message)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Groups = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Makes `optimizer` reduce gradients over the ranks before it clips and applies them.

    Returns the same object, with its state, and a new method `register_local_var(variable)`.
    Wrapping it again replaces these options.
    """
    _check_is_optimizer(optimizer)
    if op not in (Average, Sum):
        raise UsageError("a Keras optimizer takes op=Average or op=Sum")
    if op == Sum and gradient_predivide_factor != 1:
        warnings.warn("gradient_predivide_factor has no effect with op=Sum", stacklevel=2)
        gradient_predivide_factor = 1.0
    reducer = backend.Reducer(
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
        dialect.rename(optimizer if IS_KERAS_3 else unscaled(optimizer), name)
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Any,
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
) -> Any:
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
        groups=groups,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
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
) -> Any:
    """Loads a model, and makes its optimizer, with the saved state, a `DistributedOptimizer`."""
    objects: dict[str, Any] = dialect.legacy_optimizers() if legacy_opts else {}
    objects |= {cls.__name__: cls for cls in custom_optimizers or ()}
    objects |= custom_objects or {}

    def load(path: Any) -> tuple[Any, Any]:
        model = keras.models.load_model(path, custom_objects=objects)
        return model, model

    model = load_own_part(filepath, load)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    return model

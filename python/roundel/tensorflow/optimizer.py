"""`DistributedOptimizer` with the argument order of `horovod.tensorflow`."""

import warnings
from typing import Any

import tensorflow as tf

from roundel._core.gradient_plan import Groups
from roundel.basics import Average, ProcessSet, global_process_set
from roundel.tensorflow.compression import Compression


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Makes a Keras optimizer reduce its gradients: see `roundel.keras.DistributedOptimizer`."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise NotImplementedError(
            "tf.compat.v1.train optimizers are not supported: "
            "use a Keras optimizer or DistributedGradientTape"
        )
    if use_locking:
        warnings.warn("use_locking has no effect on a Keras optimizer", stacklevel=2)

    import roundel.keras  # Here, because the rest of this package works without Keras 3.

    return roundel.keras.DistributedOptimizer(
        optimizer,
        name=name,
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )

"""The part of `roundel.tensorflow` that `roundel.keras` builds on, and that does not call it."""

from roundel import basics
from roundel.basics import *  # noqa: F403
from roundel.tensorflow._compiled import xla_supported
from roundel.tensorflow._ops import (
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from roundel.tensorflow.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    join,
    reducescatter,
)
from roundel.tensorflow.compression import Compression  # type: ignore[assignment]
from roundel.tensorflow.functions import (
    BroadcastGlobalVariablesHook,
    allgather_object,
    broadcast_global_variables,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
    check_replicas,
)
from roundel.tensorflow.mpi_ops import (
    check_num_rank_power_of_2,
    handle_average_backwards_compatibility,
)
from roundel.tensorflow.sync_batch_norm import SyncBatchNormalization
from roundel.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape

__all__ = [
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "check_num_rank_power_of_2",
    "check_replicas",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "handle_average_backwards_compatibility",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
    "xla_supported",
]
__all__ += basics.__all__

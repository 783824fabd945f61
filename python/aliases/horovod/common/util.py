"""The helpers that Horovod programs import from here."""

from roundel._core.capabilities import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    mpi_built,
    nccl_built,
)
from roundel._core.gradient_plan import split_list

__all__ = [
    "ccl_built",
    "ddl_built",
    "gloo_built",
    "gpu_available",
    "mpi_built",
    "nccl_built",
    "num_rank_is_power_2",
    "split_list",
]


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether this host has a CUDA driver that Roundel can use, whatever the framework."""
    return cuda_built()


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank.bit_count() == 1

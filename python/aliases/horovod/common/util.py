"""The helpers that Horovod programs import from here."""

from collections.abc import Sequence
from typing import TypeVar

from roundel.capabilities import ccl_built, ddl_built, gloo_built, mpi_built, nccl_built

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

Item = TypeVar("Item")


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether collectives run on a GPU, which they do not."""
    return False


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank.bit_count() == 1


def split_list(items: Sequence[Item], parts: int) -> list[Sequence[Item]]:
    """Consecutive runs, of which the first ones take the remainder."""
    length, longer = divmod(len(items), parts)
    starts = [part * length + min(part, longer) for part in range(parts + 1)]
    return [items[starts[part] : starts[part + 1]] for part in range(parts)]

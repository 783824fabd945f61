import enum
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

class Collective(enum.Enum):
    ALLREDUCE = 0
    ALLGATHER = 1
    BROADCAST = 2
    ALLTOALL = 3
    REDUCESCATTER = 4
    BARRIER = 5
    JOIN = 6

class Placement:
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int

class Group:
    id: int
    ranks: list[int]
    included: bool
    rank: int
    @property
    def hosts(self) -> int: ...
    def decline(self, collective: Collective, name: str, reason: str) -> None: ...

class Library: ...

class Form:
    def __init__(
        self,
        collective: Collective,
        *,
        in_place: bool = False,
        grouped: bool = False,
        blocking: bool = True,
        skip_joined: bool = False,
        library: Library = ...,
    ) -> None: ...

class Handle:
    def done(self) -> bool: ...
    def wait(self) -> Any: ...

class Arrivals:
    def __init__(self, n_parameters: int, on_full: Callable[[int], None]) -> None: ...
    @property
    def order(self) -> list[int]: ...
    def take(self) -> list[int]: ...
    def expect(self, buckets: Sequence[Sequence[int]]) -> None: ...

class PassDetector:
    def __init__(
        self, current_pass: Callable[[], int], on_new_pass: Callable[[], None]
    ) -> None: ...
    def notice(self) -> None: ...
    def hook(self, arrivals: Arrivals, position: int) -> Callable[[object], None]: ...

def call(
    group: Group,
    form: Form,
    tensors: object = None,
    name: object = None,
    op: object = None,
    prescale: object = None,
    postscale: object = None,
    compression: object = None,
    root: object = None,
    splits: object = None,
) -> Any: ...
def load_torch(staging: ModuleType) -> Library: ...
def version() -> str: ...
def init(ranks: list[int] | None = None) -> Placement: ...
def start_mpi() -> None: ...
def mpi_launched() -> bool: ...
def mpi_threads_supported() -> bool: ...
def launcher_size() -> int: ...
def bucket_bytes() -> int: ...
def shutdown() -> None: ...
def world() -> Group: ...
def add_process_set(ranks: Sequence[int]) -> Group: ...
def remove_process_set(group: Group) -> None: ...

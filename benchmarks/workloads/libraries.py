"""Each library's fastest ordinary way to run a collective on NumPy's memory.

A collective's method does the setup and returns the call to time: one lambda around one public
function, for every library. Where there is a separate output, the call returns it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workloads.workload import Call

Array = NDArray[np.float32]


class Library(ABC):
    """Constructing one only imports it, so that the memory that `init` takes can be measured."""

    version: str

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    @abstractmethod
    def init(self) -> None: ...

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def allreduce(self, array: Array) -> Call: ...

    @abstractmethod
    def broadcast(self, array: Array) -> Call: ...

    @abstractmethod
    def allgather(self, array: Array) -> Call: ...

    @abstractmethod
    def alltoall(self, array: Array) -> Call: ...

    @abstractmethod
    def reducescatter(self, array: Array) -> Call: ...

    def allreduce_anew(self, array: Array) -> Call:
        """Not in place."""
        raise NotImplementedError

    def grouped_allreduce(self, arrays: list[Array]) -> Call:
        """One call a tensor, for a library that has no groups."""
        calls = [self.allreduce(array) for array in arrays]
        return lambda: [call() for call in calls]


class HorovodApi(Library):
    """`roundel`, or the `torch` or `tensorflow` module of Roundel or of Horovod."""

    def __init__(self, rank: int, size: int, module: str) -> None:
        super().__init__(rank, size)
        package, _, self._framework = module.partition(".")
        self._backend = import_module(self._framework or "numpy")
        self.hvd = import_module(module)
        # Horovod skips negotiation only for a name that it has seen before.
        self._name = "tensor" if package == "horovod" else None
        self.version = (
            f"{package} {import_module(package).__version__}, "
            f"{self._backend.__name__} {self._backend.__version__}"
        )

    def _view(self, array: Array) -> Any:
        return self._backend.from_numpy(array) if self._framework == "torch" else array

    def init(self) -> None:
        self.hvd.init()
        if (self.hvd.rank(), self.hvd.size()) != (self.rank, self.size):
            raise RuntimeError(f"started as rank {self.hvd.rank()} of {self.hvd.size()}")

    def barrier(self) -> None:
        if self._framework == "tensorflow":  # Horovod has no barrier there.
            self.hvd.allreduce(self._backend.constant(1.0), name="barrier").numpy()
        else:
            self.hvd.barrier()

    def allreduce(self, array: Array) -> Call:
        hvd, tensor, name = self.hvd, self._view(array), self._name
        if name:
            return lambda: hvd.allreduce_(tensor, name=name, op=hvd.Sum)
        return lambda: hvd.allreduce_(tensor, op=hvd.Sum)

    def allreduce_anew(self, array: Array) -> Call:
        hvd, tensor = self.hvd, self._view(array)
        return lambda: hvd.allreduce(tensor, op=hvd.Sum)

    def grouped_allreduce(self, arrays: list[Array]) -> Call:
        hvd, tensors, name = self.hvd, [self._view(array) for array in arrays], self._name
        return lambda: hvd.grouped_allreduce_(tensors, name=name, op=hvd.Sum)

    def broadcast(self, array: Array) -> Call:
        hvd, tensor, name = self.hvd, self._view(array), self._name
        return lambda: hvd.broadcast_(tensor, 0, name=name)

    def allgather(self, array: Array) -> Call:
        hvd, tensor, name = self.hvd, self._view(array), self._name
        return lambda: hvd.allgather(tensor, name=name)

    def alltoall(self, array: Array) -> Call:
        hvd, tensor, name = self.hvd, self._view(array), self._name
        return lambda: hvd.alltoall(tensor, name=name)

    def reducescatter(self, array: Array) -> Call:
        hvd, tensor, name = self.hvd, self._view(array), self._name
        return lambda: hvd.reducescatter(tensor, name=name, op=hvd.Sum)


class Mpi(Library):
    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        mpi4py = import_module("mpi4py")
        # mpi4py's own initialization asks for thread safety, which puts locks into every call.
        mpi4py.rc(initialize=False, finalize=True)
        self._mpi = import_module("mpi4py.MPI")
        self._world = self._mpi.COMM_WORLD
        vendor, release = self._mpi.get_vendor()
        self.version = f"{vendor} {'.'.join(map(str, release))}, mpi4py {mpi4py.__version__}"

    def init(self) -> None:
        self._mpi.Init()

    def barrier(self) -> None:
        self._world.Barrier()

    def allreduce(self, array: Array) -> Call:
        world, mpi = self._world, self._mpi
        typed = [array, mpi.FLOAT]  # Spares mpi4py from working out the type.
        return lambda: world.Allreduce(mpi.IN_PLACE, typed, op=mpi.SUM)

    def allreduce_anew(self, array: Array) -> Call:
        world, output = self._world, np.empty_like(array)
        return lambda: (world.Allreduce(array, output), output)[1]

    def broadcast(self, array: Array) -> Call:
        world = self._world
        return lambda: world.Bcast(array, 0)

    def allgather(self, array: Array) -> Call:
        world, output = self._world, np.empty(array.size * self.size, array.dtype)
        return lambda: (world.Allgather(array, output), output)[1]

    def alltoall(self, array: Array) -> Call:
        world, output = self._world, np.empty_like(array)
        return lambda: (world.Alltoall(array, output), output)[1]

    def reducescatter(self, array: Array) -> Call:
        world, output = self._world, np.empty(array.size // self.size, array.dtype)
        return lambda: (world.Reduce_scatter_block(array, output), output)[1]


class TorchDistributed(Library):
    def __init__(self, rank: int, size: int, backend: str, store: str) -> None:
        super().__init__(rank, size)
        if backend == "roundel":
            import_module("roundel.torch")
        self._backend = backend
        self._torch = import_module("torch")
        self._dist = import_module("torch.distributed")
        self._store = store
        self.version = f"torch {self._torch.__version__}"

    def _with_output(self, array: Array, count: int, *spellings: str) -> Call:
        """PyTorch renamed some collectives, and the old names warn on every call."""
        collective = next(getattr(self._dist, n) for n in spellings if hasattr(self._dist, n))
        tensor, output = map(self._torch.from_numpy, (array, np.empty(count, array.dtype)))
        return lambda: (collective(output, tensor), output)[1]

    def init(self) -> None:
        store = self._dist.FileStore(self._store, self.size)
        self._dist.init_process_group(
            self._backend, store=store, rank=self.rank, world_size=self.size
        )

    def barrier(self) -> None:
        self._dist.barrier()

    def allreduce(self, array: Array) -> Call:
        dist, tensor = self._dist, self._torch.from_numpy(array)
        return lambda: dist.all_reduce(tensor)

    def broadcast(self, array: Array) -> Call:
        dist, tensor = self._dist, self._torch.from_numpy(array)
        return lambda: dist.broadcast(tensor, 0)

    def allgather(self, array: Array) -> Call:
        count = array.size * self.size
        return self._with_output(array, count, "all_gather_single", "all_gather_into_tensor")

    def alltoall(self, array: Array) -> Call:
        return self._with_output(array, array.size, "all_to_all_single")

    def reducescatter(self, array: Array) -> Call:
        count = array.size // self.size
        return self._with_output(array, count, "reduce_scatter_single", "reduce_scatter_tensor")


def load(module: str, rank: int, size: int, folder: str) -> Library:
    if module == "mpi4py":
        return Mpi(rank, size)
    if backend := {"torch.distributed": "gloo", "roundel.torch.c10d": "roundel"}.get(module):
        return TorchDistributed(rank, size, backend, f"{folder}/store")
    return HorovodApi(rank, size, module)

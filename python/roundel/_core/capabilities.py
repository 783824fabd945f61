"""Horovod's questions about its build. Roundel has one build, which opens MPI at run time."""

from roundel import _native
from roundel.errors import UsageError


def _unused(verbose: bool = False) -> bool:
    """False: Roundel does not use this library."""
    return False


ccl_built = ddl_built = gloo_built = rocm_built = sycl_built = _unused
gloo_enabled = _unused


def cuda_built(verbose: bool = False) -> bool:
    """Whether this host has a CUDA driver that Roundel can use."""
    return _native.cuda_available()


def mpi_built(verbose: bool = False) -> bool:
    """True: every installation can use MPI."""
    return True


def mpi_enabled() -> bool:
    """Whether mpirun or srun started this process, so that the script can use MPI too."""
    return _native.mpi_launched()


def nccl_built(verbose: bool = False) -> int:
    """0, even where NCCL is used.

    Scripts take anything else to mean that Adasum averages within a host, and scale their learning
    rate to make up for it. Roundel's Adasum treats all ranks alike.
    """
    return 0


def mpi_threads_supported() -> bool:
    """Whether the script may use MPI beside Roundel. Raises ValueError unless `mpi_enabled()`."""
    if not mpi_enabled():
        raise UsageError("MPI is not enabled; start the job with `roundel run --mpi` or mpirun")
    return _native.mpi_threads_supported()

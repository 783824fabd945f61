"""Horovod's questions about its build. Roundel uses none of the libraries that they ask about."""

from roundel.errors import UsageError


def _unused(verbose: bool = False) -> bool:
    """False: Roundel does not use this library."""
    return False


ccl_built = cuda_built = ddl_built = gloo_built = mpi_built = rocm_built = sycl_built = _unused
gloo_enabled = mpi_enabled = _unused


def nccl_built(verbose: bool = False) -> int:
    """The version of NCCL in use, which is 0 for none."""
    return 0


def mpi_threads_supported() -> bool:
    """Raises ValueError, as Horovod does when MPI is not enabled."""
    raise UsageError("MPI is not enabled: the ranks communicate through shared memory")


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """Raises ValueError, as Horovod does when the timeline is not enabled."""
    raise UsageError(f"cannot write {file_path!r}: Roundel does not record a timeline")


def stop_timeline() -> None:
    """Does nothing, since no timeline can be running."""

#pragma once

// What an MPI would leave behind if its job failed or were killed.

namespace roundel::mpi {

/// MPICH removes its files in /dev/shm only in MPI_Finalize, which no failed job reaches. Call this
/// once every rank has started MPI, and so has mapped them.
void unlink_mpich_memory();

/// Open MPI's ranks outlive a killed mpirun unless they have started MPI, and their children do so
/// in any case. After this call, its death kills this rank's process group. Does nothing if Open
/// MPI has not made that group, or before Linux 5.3.
void die_with_open_mpi();

/// MPICH's launcher lets the others run on when a rank that never started MPI exits with an error.
/// After this call, such an exit ends the job.
void abort_mpich_on_failure();

}  // namespace roundel::mpi

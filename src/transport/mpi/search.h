#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>

#include "roundel/config.h"
#include "transport/mpi/api.h"

namespace roundel::mpi {

/// Opens, for good, the MPI library that belongs to the launcher. In order, that is
///   1. the one that `config.mpi_library` names;
///   2. the one that the process has loaded already, since two would not know of each other;
///   3. the one installed with the nearest ancestor process that is a launcher's;
///   4. the one that Cray's modules point to, or that the system's loader finds;
///   5. the one in the Python environment that holds Roundel.
/// Throws UsageError if there is none, or if 1 or 2 is of another family than the launcher.
Api open_library(const Config& config);

/// 0 if that is unknown.
pid_t parent_of(pid_t pid);
/// The process's executable, if that is an mpirun or one of its daemons.
std::optional<std::filesystem::path> launcher_program(pid_t pid);

}  // namespace roundel::mpi

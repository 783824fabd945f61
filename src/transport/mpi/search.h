#pragma once

#include "roundel/config.h"
#include "transport/mpi/api.h"

namespace roundel::mpi {

/// Opens, for good, the MPI library that belongs to the launcher. In order, that is
///   1. the one that `config.mpi_library` names;
///   2. the one that the process has loaded already, since two would not know of each other;
///   3. the one installed with the nearest ancestor process that is a launcher's;
///   4. the one that the system's loader finds;
///   5. the one in the Python environment that holds Roundel.
/// Throws UsageError if there is none, or if 1 or 2 is of another family than the launcher.
Api open_library(const Config& config);

}  // namespace roundel::mpi

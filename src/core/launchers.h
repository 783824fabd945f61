#pragma once

#include "core/environment.h"
#include "roundel/config.h"

namespace roundel {

/// The size of a job whose launcher tells each process only its rank. The runtime asks MPI.
inline constexpr int kSizeFromMpi = 0;

/// Sets the launcher, placement and job id from the variables of the innermost launcher.
void read_launcher(const Environment& environment, Config& config);

}  // namespace roundel

#pragma once

#include "core/environment.h"
#include "roundel/config.h"

namespace roundel {

/// Sets the launcher, placement and job id from the variables of the innermost launcher.
void read_launcher(const Environment& environment, Config& config);

}  // namespace roundel

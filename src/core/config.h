#pragma once

#include "core/environment.h"
#include "roundel/config.h"

namespace roundel {

/// Throws UsageError, naming the variable, if one is malformed.
Config parse_config(const Environment& environment);

/// Throws UsageError if the fields contradict each other or pass a limit.
void validate(const Config& config);

}  // namespace roundel

#pragma once

#include "cli/arguments.h"
#include "launch/elastic/options.h"

namespace roundel::cli {

/// Adds the flags of `roundel run` for jobs that restart, after those that name hosts. Parsing
/// writes to `options`.
void add_elastic_flags(FlagSet& flags, launch::elastic::Options& options);

}  // namespace roundel::cli

#pragma once

#include <CLI/CLI.hpp>

#include "launch/elastic/options.h"

namespace roundel::cli {

/// Adds the flags of `roundel run` for jobs that restart, after those that name hosts. Parsing
/// writes to `options`.
void add_elastic_flags(CLI::App& app, launch::elastic::Options& options);

}  // namespace roundel::cli

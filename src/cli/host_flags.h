#pragma once

// The flags that `roundel run` and `roundel doctor` share.

#include <optional>
#include <string>
#include <string_view>

#include "cli/arguments.h"
#include "launch/job.h"

namespace roundel::cli {

/// A whole number from 1 to `most`. Throws UsageError.
int parse_count(std::string_view flag, const std::string& text, int most);

/// Adds the flags that name hosts and say how to reach them. Parsing writes to `hosts` and `mpi`.
void add_reach_flags(FlagSet& flags, std::optional<launch::HostList>& hosts,
                     launch::MpiOptions& mpi);

}  // namespace roundel::cli

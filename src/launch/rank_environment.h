#pragma once

#include <optional>
#include <string>

#include "core/environment.h"
#include "launch/placement.h"
#include "roundel/config.h"

namespace roundel::launch {

/// The variables that tell a rank who it is. They replace inherited ones.
Environment::Variables identity_variables(const Placement& placement, const std::string& job_id,
                                          const std::string& hostname);

/// Thread counts, allocator settings and the like for a rank that has `threads` cores, leaving out
/// whatever `user` has decided. `glibc_version` is of the form "2.36".
Environment::Variables tuning_variables(const Environment& user, int threads,
                                        const std::string& glibc_version);

/// Why binding ranks to `shares` would not work or would defeat the user's settings, if so.
std::optional<std::string> reason_not_to_bind(const Environment& user, const CpuShares& shares);

}  // namespace roundel::launch

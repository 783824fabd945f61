#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/environment.h"
#include "launch/local/placement.h"
#include "roundel/config.h"

namespace roundel::launch {

/// Names the file in which a rank of `roundel.run` leaves what its function returned.
inline constexpr const char* kResultVariable = "ROUNDEL_RESULT_FILE";

/// The variables that tell a rank who it is. They replace inherited ones. With no `job_id`, the
/// engine is to ask MPI, and only Horovod's are set.
Environment::Variables identity_variables(const Placement& placement, const std::string& job_id,
                                          const std::string& hostname);

/// The same under torchrun's names, for a job with `slots` ranks on each host.
Environment::Variables torchrun_variables(const Placement& placement, std::span<const int> slots);

/// `variables` without those that make this process a rank of some outer job, or say where that
/// job's ranks meet.
Environment::Variables without_identity(Environment::Variables variables);
/// `added` over the rest of `environment`, for a job of its own.
Environment environment_with(Environment::Variables added, const Environment& environment);

/// Whether an inherited variable holds on other hosts too, and so is sent there.
bool is_forwarded(std::string_view name);

/// A PYTHONPATH with which `import horovod` gets Roundel even where a real Horovod is installed,
/// and Python runs the package's `startup/sitecustomize.py`. It is empty unless this executable
/// came with the Python package.
Environment::Variables python_variables(const Environment& user);

/// Thread counts, allocator settings and the like for a rank that has `threads` cores, leaving out
/// whatever `user` has decided. `glibc_version` is of the form "2.36".
Environment::Variables tuning_variables(const Environment& user, int threads,
                                        const std::string& glibc_version);

/// Why binding ranks to `shares` would not work or would defeat the user's settings, if so.
std::optional<std::string> reason_not_to_bind(const Environment& user, const CpuShares& shares);

}  // namespace roundel::launch

#pragma once

#include <filesystem>
#include <optional>

namespace roundel {

/// How many CPUs' worth of time this process's cgroup (version 1 or 2) and its ancestors allow, if
/// they set a limit. `root` is where /proc and /sys are found.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace roundel

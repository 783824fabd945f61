#pragma once

// The cores, memory and disk that a rank may use, given that others may share them.

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "roundel/group.h"

namespace roundel::recommender {

/// OMP_NUM_THREADS, which launchers set, or else this rank's share of the CPUs that it may run on.
/// Collective.
std::size_t threads_available(const Group& group);

struct Limit {
  /// Equal among the ranks of a host that share the limit.
  std::string key;
  /// Completes "but ... only so many bytes".
  std::string description;
  double bytes = 0;
};

/// What is free on the host, and in each cgroup (version 1 or 2) around this process that has a
/// limit. `root` is where /proc and /sys are found.
std::vector<Limit> memory_limits(const std::filesystem::path& root = "/");

/// Throws UsageError unless `directory` is one.
Limit disk_limit(const std::filesystem::path& directory);

/// Stops the job if the ranks that share a limit need more than it between them. Collective.
void require_room(const Group& group, const std::vector<Limit>& limits, double bytes,
                  const std::string& remedy);

/// Such as "1.50 GiB".
std::string format_bytes(double bytes);

}  // namespace roundel::recommender

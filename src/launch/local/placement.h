#pragma once

#include <optional>
#include <vector>

#include "launch/local/topology.h"

namespace roundel::launch {

struct CpuShares {
  /// Disjoint, one for each local rank. Empty if there are more ranks than CPUs: the scheduler
  /// evens that out better than any fixed assignment.
  std::vector<CpuList> cpus;
  /// Compute threads that each rank can keep busy. It is the same for all, because a step waits for
  /// the slowest rank, and because a parallel sum's rounding depends on the number of threads.
  int threads = 1;
};

/// Gives each rank whole cores while there are enough, else hardware threads. The smallest share is
/// as large as it can be; within that, shares end where packages and caches end. `quota` is the
/// cgroup's limit in CPUs.
CpuShares divide_cpus(const Domain& machine, int ranks, std::optional<double> quota = {});

}  // namespace roundel::launch

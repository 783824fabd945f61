#pragma once

#include <string_view>
#include <vector>

#include "core/environment.h"
#include "launch/hosts.h"

namespace roundel::launch {

/// Whether this process runs under sbatch or salloc. A task of `srun` does not count: it has been
/// given its place already.
bool in_slurm_allocation(const Environment& environment);

/// The allocation's nodes, with a slot for each task. If `ranks` is more than the tasks, the nodes
/// share them evenly.
HostList slurm_hosts(const Environment& environment, int ranks);

/// "2(x3),1" stands for 2, 2, 2 and 1. Throws UsageError.
std::vector<int> expand_task_counts(std::string_view text);

}  // namespace roundel::launch

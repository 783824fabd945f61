#pragma once

#include <vector>

#include "launch/job.h"

namespace roundel::launch {

/// As the shell knows it, since a mounted folder's physical path may hold on this host alone.
std::string working_directory(const Environment& environment);

/// Checks the hosts, then has mpirun start as many ranks on each as it has slots.
Outcome run_with_mpirun(const Job& job, const std::vector<Host>& listed, const Environment& given);

}  // namespace roundel::launch

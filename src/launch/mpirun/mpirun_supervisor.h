#pragma once

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "launch/mpirun/mpirun.h"
#include "launch/report/output.h"
#include "launch/supervisor.h"

namespace roundel::launch {

struct MpirunJob {
  /// Starts a relay for each rank.
  ProcessSpec mpirun;
  MpiFlavour flavour;
  std::vector<std::string> host_of_rank;
  std::chrono::milliseconds start_timeout;
  /// Zero is for ever.
  std::chrono::milliseconds peer_timeout;
  Supervision supervision;
  /// If not empty, each rank's result goes to a file here that is named by its number.
  std::filesystem::path results;
};

/// Does for ranks that mpirun starts what `supervise` does for this process's own children.
Outcome supervise_mpirun(const MpirunJob& job);

}  // namespace roundel::launch

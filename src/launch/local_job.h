#pragma once

#include <string>
#include <vector>

#include "core/environment.h"
#include "launch/output.h"
#include "launch/supervisor.h"

namespace roundel::launch {

/// A job whose ranks all run on this host.
struct LocalJob {
  std::vector<std::string> command;
  int ranks = 1;
  /// What flags have asked for, as the variables that carry it. They replace inherited ones.
  Environment::Variables settings;
  OutputOptions output;
  bool bind = true;
  bool verbose = false;
};

/// Places the ranks and supervises them. Throws UsageError if the job cannot start as given.
ExitStatus run(const LocalJob& job, const Environment& environment);

}  // namespace roundel::launch

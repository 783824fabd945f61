#pragma once

#include <chrono>
#include <exception>
#include <vector>

#include "launch/process.h"
#include "launch/report/outcome.h"
#include "launch/report/output.h"

namespace roundel::launch {

/// What does not depend on who starts the ranks.
struct Supervision {
  OutputOptions output;
  /// From a signal of the user's until SIGKILL.
  std::chrono::milliseconds grace_period;
  bool prints_summary;
};

/// Prints the error on stderr, and returns the status that its kind calls for.
ExitStatus report_error(const std::exception& error);

/// Starts a process for each rank and forwards their output until all have ended, or until a
/// failure or a signal ends the job. Says why on stderr, and leaves no descendant behind. The
/// calling process must have no other thread.
Outcome supervise(const std::vector<ProcessSpec>& ranks, const Supervision& options);

}  // namespace roundel::launch

#pragma once

#include <cstdint>
#include <exception>
#include <vector>

#include "launch/output.h"
#include "launch/process.h"

namespace roundel::launch {

enum ExitStatus : std::uint8_t { kSuccess = 0, kFailure = 1, kBadUsage = 2 };

/// Prints the error on stderr, and returns the status that its kind calls for.
ExitStatus report_error(const std::exception& error);

/// Starts a process for each rank and forwards their output until all have ended, or until a
/// failure or a signal ends the job. Says why on stderr, and leaves no descendant behind. The
/// calling process must have no other thread.
ExitStatus supervise(const std::vector<ProcessSpec>& ranks, const OutputOptions& options);

}  // namespace roundel::launch

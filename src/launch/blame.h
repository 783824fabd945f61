#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>

namespace roundel::launch {

/// How a rank ended, if badly and before the launcher signalled it.
struct Failure {
  int rank = 0;
  int exit_code = 0;  // 128 plus the signal, if one killed it.
  int signal = 0;
  std::chrono::steady_clock::time_point exited_at{};
  std::optional<std::chrono::steady_clock::time_point> last_stderr{};
  std::string host{};  // Empty if the job has only this one.
};

/// Whether the rank ended as one does that has merely lost a peer: with status 1.
bool may_be_consequence(const Failure& failure);

/// The failure that most likely caused the others. `failures` is in order of exit, and not empty.
///
/// That order is not enough: a rank's connections close before it has finished exiting, and the
/// peers that notice may overtake it.
const Failure& first_cause(std::span<const Failure> failures);

/// Horovod's line, followed by the name of the signal and of the host, if there are any.
std::string describe(const Failure& failure);

}  // namespace roundel::launch

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "os/words.h"

namespace roundel::launch {

enum ExitStatus : std::uint8_t { kSuccess = 0, kFailure = 1, kBadUsage = 2 };

/// The rank whose failure ended a job.
struct Culprit {
  int rank = 0;
  /// As the job's list of hosts has it, except that this host goes by `own_host_name()`.
  std::string host;
  /// As in "KeyError: 'label'" or "killed by SIGKILL".
  std::string cause;
  /// 128 plus the signal, if one killed it. 0 also if it had not exited.
  int exit_code = 0;

  bool operator==(const Culprit&) const = default;
};

/// How a job ended. The user has been told all of it.
struct Outcome {
  ExitStatus status = kSuccess;
  /// The signal with which the user asked for the end, or 0.
  int interrupt = 0;
  std::optional<Culprit> culprit{};
  /// Those that could not be reached or cannot run the job. If there are any, no rank was started.
  Words unusable_hosts{};
  /// Why the job failed, if that was no rank's fault.
  std::string error{};

  bool operator==(const Outcome&) const = default;
};

/// One line, to take an outcome from a child process to its parent.
std::string encode_outcome(const Outcome& outcome);
/// Nothing, unless the text is all of such a line.
std::optional<Outcome> decode_outcome(std::string_view text);

}  // namespace roundel::launch

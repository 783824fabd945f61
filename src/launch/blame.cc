#include "launch/blame.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "launch/signals.h"

namespace roundel::launch {
namespace {

/// How long an interpreter with a framework loaded may take from its traceback to its exit.
constexpr std::chrono::seconds kLongestExit{2};

// A rank prints its error before it closes its connections, and its peers print theirs after.
std::chrono::steady_clock::time_point failed_at(const Failure& failure) {
  if (may_be_consequence(failure) && failure.last_stderr &&
      failure.exited_at - *failure.last_stderr < kLongestExit) {
    return *failure.last_stderr;
  }
  return failure.exited_at;
}

}  // namespace

bool may_be_consequence(const Failure& failure) { return failure.exit_code == 1; }

const Failure& first_cause(std::span<const Failure> failures) {
  return *std::ranges::min_element(failures, {}, [](const Failure& failure) {
    return std::pair(may_be_consequence(failure), failed_at(failure));
  });
}

std::string describe(const Failure& failure) {
  std::string line =
      fmt::format("Process {} exit with status code {}.", failure.rank, failure.exit_code);
  if (failure.signal != 0)
    line += fmt::format(" It was killed by {}.", signal_name(failure.signal));
  if (!failure.host.empty()) line += fmt::format(" It ran on {}.", failure.host);
  return line;
}

}  // namespace roundel::launch

#pragma once

#include <functional>
#include <string>

#include <gmock/gmock.h>

#include "roundel/roundel.h"

namespace roundel::test {

/// So small that tensors of a few hundred bytes take many steps, and messages several letters.
inline constexpr std::size_t kTinyStaging = 256;

/// The configuration of one rank of a job that no other test or process shares.
Config config_for(int rank, int size, const std::string& job_id);
std::string unique_job_id();

/// Runs `body(rank)` on `size` threads. An exception that escapes fails the test.
void run_threads(int size, const std::function<void(int rank)>& body);

struct JobOptions {
  std::size_t staging_bytes = kTinyStaging;
  DirectRead direct_read = DirectRead::kAuto;
  LogLevel log_level = LogLevel::kWarning;
  std::chrono::milliseconds stall_warning = std::chrono::seconds(60);
};

/// Runs a job whose ranks are threads. They see the shared memory at one address, so that
/// ThreadSanitizer checks the protocols between ranks as well as those within one.
void run_job(int size, const std::function<void(Runtime& runtime, int rank)>& body,
             const JobOptions& options = {});

/// The message of the `Expected` that `call` throws, or "nothing was thrown".
template <typename Expected, typename Call>
std::string error_of(const Call& call) {
  try {
    static_cast<void>(call());
  } catch (const Expected& error) {
    return error.what();
  }
  return "nothing was thrown";
}

/// The sum over a group of one number from each member.
int sum_over(const Group& group, int value, const std::string& name = "");

}  // namespace roundel::test

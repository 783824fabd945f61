#pragma once

#include <functional>
#include <string>

#include <gmock/gmock.h>

#include "roundel/roundel.h"

namespace roundel::test {

class Switchboard;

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
  /// By rank: its host, numbered by lowest rank. Empty means `current_layout`'s.
  std::vector<int> hosts{};
  /// Joins the hosts. Null makes one for the job.
  std::shared_ptr<Switchboard> switchboard{};
  /// So few that small arrays still go through the pipelines.
  std::size_t eager_bytes_across_hosts = 1024;
  /// Has the last word on each rank's settings.
  std::function<void(Config&)> configure{};
};

/// How the ranks of a job are dealt to hosts.
enum class Layout : std::uint8_t { kOneHost, kHostEach, kPairs, kAllButOne, kRoundRobin };
std::vector<int> hosts_for(Layout layout, int size);

/// The base of suites whose every test runs in each layout; see ROUNDEL_IN_EVERY_LAYOUT.
class InEveryLayout : public testing::TestWithParam<Layout> {
 public:
  static inline Layout current_layout = Layout::kOneHost;
  static std::string name(const testing::TestParamInfo<Layout>& info);

 protected:
  void SetUp() override { current_layout = GetParam(); }
  void TearDown() override { current_layout = Layout::kOneHost; }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define ROUNDEL_IN_EVERY_LAYOUT(Suite)                                                          \
  class Suite : public InEveryLayout {};                                                        \
  INSTANTIATE_TEST_SUITE_P(, Suite,                                                             \
                           testing::Values(Layout::kOneHost, Layout::kHostEach, Layout::kPairs, \
                                           Layout::kAllButOne, Layout::kRoundRobin),            \
                           InEveryLayout::name)
// NOLINTEND(bugprone-macro-parentheses)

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

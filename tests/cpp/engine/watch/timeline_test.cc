#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "support/job.h"

namespace roundel::test {
namespace {

using testing::HasSubstr;

ROUNDEL_IN_EVERY_LAYOUT(Timeline);

/// By name, how many allreduces each rank has in the trace, which is then removed.
std::map<std::string, std::vector<int>> take_counts(const std::string& path, int ranks) {
  std::map<std::string, std::vector<int>> counts;
  for (const nlohmann::json& event : nlohmann::json::parse(std::ifstream(path))) {
    if (event["name"] != "ALLREDUCE") continue;
    std::vector<int>& by_rank = counts.try_emplace(event["args"]["name"], ranks).first->second;
    ++by_rank.at(event["pid"]);
  }
  std::filesystem::remove(path);
  return counts;
}

TEST_P(Timeline, HoldsEachOperationOfEachRankBetweenItsStartAndItsEnd) {
  const std::string stem = testing::TempDir() + unique_job_id();
  // More than one note holds.
  const std::string name(250, 'n');
  constexpr int kCalls = 300;
  run_job(3, [&](Runtime& runtime, int /*rank*/) {
    sum_over(runtime.world(), 1, "before");
    runtime.start_timeline(stem + "-first");
    runtime.world().barrier();
    for (int call = 0; call < kCalls; ++call) sum_over(runtime.world(), 1, name);
    runtime.world().barrier();
    runtime.stop_timeline();
    sum_over(runtime.world(), 1, "between");
    runtime.world().barrier();
    runtime.start_timeline(stem + "-second");
    runtime.world().barrier();
    sum_over(runtime.world(), 1, "\"\\\n\xff");
  });
  using Counts = std::map<std::string, std::vector<int>>;
  EXPECT_EQ(take_counts(stem + "-first", 3), (Counts{{name, {kCalls, kCalls, kCalls}}}));
  EXPECT_EQ(take_counts(stem + "-second", 3), (Counts{{"\"\\\n\ufffd", {1, 1, 1}}}));
}

TEST(TimelineFile, ThatCannotBeWrittenIsAnErrorAfterWhichTheJobGoesOn) {
  run_job(2, [](Runtime& runtime, int rank) {
    if (rank == 0) {
      EXPECT_THAT(error_of<UsageError>([&] { runtime.start_timeline("/dev/full"); }),
                  HasSubstr("cannot write the timeline '/dev/full': No space left on device"));
    }
    EXPECT_EQ(sum_over(runtime.world(), 1), 2);
  });
}

}  // namespace
}  // namespace roundel::test

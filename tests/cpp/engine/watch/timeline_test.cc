#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "engine/watch/json_array_file.h"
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

/// The limit on a file's size cuts a write short at that byte, and its signal brings the kill.
void append_until_killed(const std::string& path, rlim_t bytes) {
  watch::JsonArrayFile file(path, "0");
  std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
  const rlimit limit{.rlim_cur = bytes, .rlim_max = bytes};
  setrlimit(RLIMIT_FSIZE, &limit);
  for (int count = 0; count < 9; ++count) file.append(",\"" + std::string(4997, 'x') + '"');
}

TEST(TimelineFileDeathTest, KeepsEveryFinishedWriteWhenAKillCutsOneShort) {
  const std::filesystem::path folder = testing::TempDir() + unique_job_id();
  std::filesystem::create_directory(folder);
  const std::string path = folder / "t.json";
  for (const rlim_t bytes : {4096, 8192, 12288, 16384}) {
    EXPECT_EXIT(append_until_killed(path, bytes), testing::KilledBySignal(SIGKILL), "");
    EXPECT_EQ(nlohmann::json::parse(std::ifstream(path)).size(), 1 + (bytes / 5000));
  }
  watch::JsonArrayFile(path, "0").append(",1");
  EXPECT_EQ(nlohmann::json::parse(std::ifstream(path)), nlohmann::json({0, 1}));
  EXPECT_EQ(std::filesystem::remove_all(folder), 2) << "a spare copy is left";
}

}  // namespace
}  // namespace roundel::test

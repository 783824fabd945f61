#include "recommender/run/resources.h"

#include <unistd.h>

#include <map>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "os/file.h"

namespace roundel::recommender {
namespace {

/// The bytes of each limit that is found among these files.
std::vector<double> limits_among(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + "roundel-" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    make_directories((root / name).parent_path());
    OutputFile(root / name).write(text);
  }
  std::vector<double> bytes;
  for (const Limit& limit : memory_limits(root)) bytes.push_back(limit.bytes);
  std::filesystem::remove_all(root);
  return bytes;
}

TEST(MemoryLimits, AreTheHostAndEveryLimitedAncestorLessWhatCannotBeReclaimed) {
  EXPECT_EQ(limits_among({{"proc/meminfo", "MemTotal: 9 kB\nMemAvailable:   7 kB\n"},
                          {"proc/self/cgroup", "0::/job/step/task\n"},
                          {"sys/fs/cgroup/job/step/task/memory.max", "max\n"},
                          {"sys/fs/cgroup/job/step/memory.max", "6000\n"},
                          {"sys/fs/cgroup/job/memory.max", "5000\n"},
                          {"sys/fs/cgroup/job/memory.stat", "file 3000\nanon 400\n"}}),
            (std::vector<double>{7168, 6000, 4600}));
}

TEST(MemoryLimits, AreFoundInAContainerOfVersionOne) {
  EXPECT_EQ(limits_among({{"proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n"},
                          {"sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"},
                          {"sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 100\n"}}),
            std::vector<double>{800});
}

}  // namespace
}  // namespace roundel::recommender

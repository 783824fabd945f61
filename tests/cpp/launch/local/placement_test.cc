#include "launch/local/placement.h"

#include <algorithm>
#include <random>
#include <set>
#include <string>
#include <utility>

#include <gtest/gtest.h>

namespace roundel::launch {
namespace {

/// The ranks' CPUs and the thread count, as in "0-1 2-3 x2".
std::string plan(const std::string& machine, int ranks, const CpuList& allowed = {},
                 std::optional<double> quota = {}) {
  const CpuShares shares = divide_cpus(synthetic_topology(machine, allowed), ranks, quota);
  std::string text;
  for (const CpuList& cpus : shares.cpus) text += format_cpus(cpus) + " ";
  return text + "x" + std::to_string(shares.threads);
}

TEST(Placement, KeepsACoresHardwareThreadsTogether) {
  EXPECT_EQ(plan("core:4 pu:2", 1), "0-7 x4");
  EXPECT_EQ(plan("core:4 pu:2", 2), "0-3 4-7 x2");
  EXPECT_EQ(plan("core:4 pu:2", 3), "0-1 2-3 4-7 x1");
  EXPECT_EQ(plan("core:4 pu:2(indexes=0,4,1,5,2,6,3,7)", 2), "0-1,4-5 2-3,6-7 x2");
}

TEST(Placement, FollowsPackagesAndNotCpuNumbers) {
  EXPECT_EQ(plan("pack:2 core:2 pu:1(indexes=0,2,1,3)", 2), "0,2 1,3 x2");
}

TEST(Placement, StaysInsideACacheWhenThatCostsNoCore) {
  EXPECT_EQ(plan("pack:1 l3:2 core:4 pu:1", 3), "0-1 2-3 4-7 x2");
  EXPECT_EQ(plan("pack:2 l3:2 core:2 pu:1", 2), "0-3 4-7 x4");
}

TEST(Placement, SpansPackagesRatherThanStarveARank) {
  EXPECT_EQ(plan("pack:2 core:6 pu:1", 3), "0-3 4-7 8-11 x4");
}

TEST(Placement, SplitsCoresOnlyWhenTheyRunOut) {
  EXPECT_EQ(plan("core:2 pu:2", 3), "0 1 2-3 x1");
  EXPECT_EQ(plan("core:2 pu:2", 4), "0 1 2 3 x1");
  EXPECT_EQ(plan("core:2 pu:2", 5), "x1");
}

TEST(Placement, UsesOnlyAllowedCpus) {
  EXPECT_EQ(plan("pack:2 core:4 pu:2", 2, {1, 2, 3, 12, 14}), "1-3 12,14 x2");
  EXPECT_EQ(plan("pack:2 core:4 pu:2", 2, {5}), "x1");
}

TEST(Placement, CopesWithoutCoresAndWithThousandsOfCpus) {
  EXPECT_EQ(plan("pu:4", 2), "0-1 2-3 x2");
  EXPECT_EQ(plan("pack:2 core:512 pu:2", 2), "0-1023 1024-2047 x512");
}

TEST(Placement, LimitsThreadsToTheQuota) {
  EXPECT_EQ(plan("core:16 pu:1", 2, {}, 5.0), "0-7 8-15 x2");
  EXPECT_EQ(plan("core:16 pu:1", 2, {}, 0.5), "0-7 8-15 x1");
  EXPECT_EQ(plan("core:16 pu:1", 2, {}, 64.0), "0-7 8-15 x8");
}

// CPUs 2n and 2n + 1 form core n.
void expect_fair_partition(const CpuShares& shares, const CpuList& allowed, int ranks) {
  std::set<int> cores;
  for (const int cpu : allowed) cores.insert(cpu / 2);
  const int fair = static_cast<int>(cores.size()) / ranks;
  EXPECT_EQ(shares.threads, std::max(1, fair));
  ASSERT_EQ(std::ssize(shares.cpus), ranks);

  CpuList used;
  std::size_t cores_touched = 0;
  for (const CpuList& share : shares.cpus) {
    std::set<int> own;
    for (const int cpu : share) own.insert(cpu / 2);
    EXPECT_GE(std::ssize(own), shares.threads);
    cores_touched += own.size();
    used.insert(used.end(), share.begin(), share.end());
  }
  std::ranges::sort(used);
  EXPECT_EQ(used, allowed);
  EXPECT_TRUE(fair == 0 || cores_touched == cores.size()) << "a core is split";
}

TEST(Placement, PartitionsAnyMaskFairly) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  for (int trial = 0; trial < 100; ++trial) {
    CpuList allowed{0};
    for (int cpu = 1; cpu < 48; ++cpu) {
      if (std::cmp_less_equal(random() % 100, trial)) allowed.push_back(cpu);
    }
    const Domain machine = synthetic_topology("pack:2 l3:3 core:4 pu:2", allowed);
    for (int ranks = 1; ranks <= std::ssize(allowed); ++ranks) {
      SCOPED_TRACE(std::to_string(ranks) + " ranks on " + format_cpus(allowed));
      expect_fair_partition(divide_cpus(machine, ranks), allowed, ranks);
    }
  }
}

}  // namespace
}  // namespace roundel::launch

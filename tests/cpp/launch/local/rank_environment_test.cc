#include "launch/local/rank_environment.h"

#include <gtest/gtest.h>

namespace roundel::launch {
namespace {

using Variables = Environment::Variables;

Variables tuning(const Variables& user, const std::string& glibc = "2.36") {
  return tuning_variables(Environment(user), 4, glibc);
}

/// For two ranks with four CPUs each.
bool binds(const Variables& user) {
  const CpuShares shares{.cpus = {{0, 1, 2, 3}, {4, 5, 6, 7}}, .threads = 2};
  return !reason_not_to_bind(Environment(user), shares);
}

TEST(Tuning, SetsNothingThatTheUserDid) {
  const Variables defaults = tuning({});
  EXPECT_EQ(defaults.at("OMP_NUM_THREADS"), "4");
  EXPECT_EQ(tuning(defaults), Variables());
}

TEST(Tuning, TakesAnEmptyVariableForUnset) {
  EXPECT_EQ(tuning({{"OMP_NUM_THREADS", ""}}).at("OMP_NUM_THREADS"), "4");
}

TEST(Tuning, MakesOtherLibrariesFollowTheUsersOpenMpCount) {
  const Variables chosen = tuning({{"OMP_NUM_THREADS", "8,2"}});
  EXPECT_EQ(chosen.at("MKL_NUM_THREADS"), "8");
  EXPECT_EQ(chosen.at("OPENBLAS_NUM_THREADS"), "8");
  EXPECT_EQ(chosen.at("TF_NUM_INTRAOP_THREADS"), "8");
  EXPECT_EQ(tuning({{"OMP_NUM_THREADS", "many"}}).at("MKL_NUM_THREADS"), "4");
}

TEST(Tuning, RespectsGlibcTunables) {
  const Variables chosen = tuning({{"GLIBC_TUNABLES", "glibc.malloc.mmap_threshold=4096"}});
  EXPECT_FALSE(chosen.contains("MALLOC_MMAP_THRESHOLD_"));
  EXPECT_TRUE(chosen.contains("MALLOC_TRIM_THRESHOLD_"));
}

TEST(Tuning, TurnsMmapOffWhereGlibcRefusesALargeThreshold) {
  EXPECT_EQ(tuning({}, "2.28").at("MALLOC_MMAP_MAX_"), "0");
  EXPECT_FALSE(tuning({}, "2.9").contains("MALLOC_MMAP_THRESHOLD_"));
  EXPECT_FALSE(tuning({}, "2.35").contains("MALLOC_MMAP_MAX_"));
  EXPECT_FALSE(tuning({{"MALLOC_MMAP_THRESHOLD_", "4096"}}, "2.28").contains("MALLOC_MMAP_MAX_"));
}

TEST(Binding, YieldsToMoreThreadsThanAShareHolds) {
  EXPECT_TRUE(binds({}));
  EXPECT_TRUE(binds({{"OMP_NUM_THREADS", "4"}}));
  EXPECT_FALSE(binds({{"OMP_NUM_THREADS", "5"}}));
  EXPECT_FALSE(binds({{"TF_NUM_INTRAOP_THREADS", "8"}}));
}

TEST(Binding, YieldsToNumberedCpus) {
  EXPECT_FALSE(binds({{"GOMP_CPU_AFFINITY", "0-7"}}));
  EXPECT_FALSE(binds({{"OMP_PLACES", "{0:4},{4:4}"}}));
  EXPECT_FALSE(binds({{"OMP_PLACES", "0,1"}}));
  EXPECT_FALSE(binds({{"KMP_AFFINITY", "explicit,proclist=[0-3]"}}));
}

TEST(Binding, StaysWhereUnboundRanksWouldPickTheSameCpus) {
  EXPECT_TRUE(binds({{"OMP_NUM_THREADS", "8"}, {"OMP_PLACES", "cores(4)"}}));
  EXPECT_TRUE(binds({{"OMP_NUM_THREADS", "8"}, {"OMP_PROC_BIND", "close"}}));
  EXPECT_TRUE(binds({{"OMP_NUM_THREADS", "8"}, {"KMP_AFFINITY", "granularity=fine,compact,1,0"}}));
  EXPECT_FALSE(binds({{"OMP_NUM_THREADS", "8"}, {"OMP_PROC_BIND", "FALSE"}}));
}

}  // namespace
}  // namespace roundel::launch

#include <algorithm>
#include <array>
#include <string>

#include "support/random_job.h"
#include "transport/cluster/message_exchange.h"

namespace roundel::test {
namespace {

class RandomOperations : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, RandomOperations, testing::Range(1, 6),
                         testing::PrintToStringParamName());

TEST_P(RandomOperations, MatchTheReferenceThroughTinyBuffers) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    check_random_job(GetParam(), 10 * GetParam() + seed, 50, 70,
                     {.direct_read = DirectRead::kNever});
  }
}

TEST_P(RandomOperations, MatchTheReferenceWhenReadDirectly) {
  for (unsigned seed = 6; seed < 8; ++seed) {
    check_random_job(GetParam(), 10 * GetParam() + seed, 50, 70,
                     {.direct_read = DirectRead::kAlways});
  }
}

TEST_P(RandomOperations, MatchTheReferenceWithDefaultBuffers) {
  check_random_job(GetParam(), 10 * GetParam() + 8, 12, 6000,
                   {.staging_bytes = Config().staging_bytes});
}

TEST(ManyRanks, MatchTheReference) { check_random_job(19, 0, 25, 8, {.staging_bytes = 4096}); }

class AcrossHosts : public testing::TestWithParam<std::string> {
 protected:
  /// The parameter has a letter for each rank, which names its host.
  static void check(unsigned seed, int case_count, std::int64_t most_rows, JobOptions options) {
    for (const char host : GetParam()) options.hosts.push_back(host - 'a');
    const auto size = static_cast<int>(GetParam().size());
    check_random_job(size, 10 * size + seed, case_count, most_rows, options);
  }
};
INSTANTIATE_TEST_SUITE_P(, AcrossHosts,
                         testing::Values("ab", "aabb", "aaab", "abbb", "abcde", "abcabca",
                                         "aabbcdefg"),
                         [](const auto& each) { return each.param; });

TEST_P(AcrossHosts, RandomOperationsMatchTheReferenceThroughTinyBuffers) {
  for (unsigned seed = 0; seed < 2; ++seed) check(seed, 60, 70, {});
}

TEST_P(AcrossHosts, RandomOperationsMatchTheReferenceWithLargeBuffers) {
  check(2, 10, 3000, {.staging_bytes = 1 << 16});
}

TEST_P(AcrossHosts, RandomOperationsMatchTheReferenceWithinAnnouncements) {
  check(3, 25, 400, {.eager_bytes_across_hosts = cluster::kEagerBytesOfPair});
}

}  // namespace
}  // namespace roundel::test

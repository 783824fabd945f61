#include "transport/shm/direct.h"

#include <array>
#include <numeric>

#include "support/job.h"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using shm::Race;

/// The first heat of each way meets page faults.
Race after_heats(std::chrono::nanoseconds direct, std::chrono::nanoseconds staged) {
  Race race;
  for (int heat = 0; heat < Race::kHeats; ++heat) {
    EXPECT_FALSE(race.awaits_verdict());
    const std::chrono::nanoseconds usual = race.reads_directly() ? direct : staged;
    race.record(heat < 2 ? 1s : usual, 1000);
  }
  EXPECT_TRUE(race.awaits_verdict());
  return race;
}

TEST(Race, BeginsWithTheDirectReadThatIsTheProbe) { EXPECT_TRUE(Race().reads_directly()); }

TEST(Race, AllMembersTakeTheWayWhoseSlowestMemberIsFaster) {
  for (const bool direct_wins : {false, true}) {
    std::array races{after_heats(20us, 5us), after_heats(10us, direct_wins ? 30us : 15us)};
    const std::array reports{races[0].report(), races[1].report()};
    for (Race& race : races) {
      race.decide(reports);
      race.record(1ns, 1000);
      EXPECT_FALSE(race.awaits_verdict());
      EXPECT_EQ(race.reads_directly(), direct_wins);
    }
  }
}

TEST(Race, DeliveriesAreRightBeforeAndAfterTheVerdict) {
  const auto body = [](Runtime& runtime, int rank) {
    for (int round = 0; round < 2 * Race::kHeats; ++round) {
      for (const std::size_t count : {20'000, 30'000, 100'000}) {
        std::vector<int> expected(count);
        std::iota(expected.begin(), expected.end(), round);
        std::vector<int> values = rank == round % 3 ? expected : std::vector<int>(count);
        runtime.world().broadcast({view(values)}, {.root = round % 3});
        EXPECT_EQ(values, expected);
      }
    }
  };
  run_job(3, body, {.staging_bytes = 1 << 16});
}

}  // namespace
}  // namespace roundel::test

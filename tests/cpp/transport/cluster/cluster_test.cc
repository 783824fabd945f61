// What crosses between hosts. Whether the results are right is the other suites' question.

#include <array>
#include <atomic>
#include <bit>
#include <latch>
#include <numeric>
#include <thread>
#include <tuple>

#include <fmt/core.h>

#include "support/job.h"
#include "support/memory_network.h"
#include "transport/connect.h"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::HasSubstr;
using Tally = Switchboard::Tally;

/// What each host sends to others while all ranks run `body`.
std::vector<Tally> traffic_of(const std::vector<int>& hosts,
                              const std::function<void(const Group& world, int rank)>& body) {
  const auto size = static_cast<int>(hosts.size());
  const auto switchboard = std::make_shared<Switchboard>(size);
  std::vector<std::vector<Tally>> sent(size);
  std::latch counted(size);
  const auto count = [&](Runtime& runtime, int rank) {
    body(runtime.world(), rank);
    sent[rank] = switchboard->sent_by(rank);
    counted.arrive_and_wait();
  };
  run_job(size, count, {.staging_bytes = 1 << 16, .hosts = hosts, .switchboard = switchboard});

  std::vector<Tally> by_host(std::ranges::max(hosts) + 1);
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      EXPECT_TRUE(hosts[from] != hosts[to] || sent[from][to].messages == 0);
      by_host[hosts[from]].messages += sent[from][to].messages;
      by_host[hosts[from]].bytes += sent[from][to].bytes;
    }
  }
  return by_host;
}

constexpr std::size_t kFloats = 1 << 18;

auto sends_about(std::size_t bytes) {
  return testing::Field(&Tally::bytes, testing::AllOf(testing::Ge(bytes - bytes / 100),
                                                      testing::Le(bytes + bytes / 100 + 200)));
}

TEST(Traffic, AnAllreduceCrossesOnceHoweverManyRanksAHostHas) {
  for (const std::vector<int>& hosts :
       {std::vector{0, 1}, {0, 0, 1, 1}, {0, 0, 0, 1}, {0, 1, 0, 1, 1}}) {
    for (const Compression compression : {Compression::kNone, Compression::kFloat16}) {
      const auto sent = traffic_of(hosts, [&](const Group& world, int /*rank*/) {
        std::vector<float> values(kFloats, 1.0f);
        world.allreduce({view(values)}, {.compression = compression});
      });
      EXPECT_THAT(sent, Each(sends_about(kFloats * (compression == Compression::kNone ? 4 : 2))));
    }
  }
}

TEST(Traffic, ABroadcastLeavesNoHostMoreThanTwice) {
  const auto sent = traffic_of({0, 0, 1, 2, 2, 3, 4, 5}, [](const Group& world, int rank) {
    std::vector<float> values(kFloats, static_cast<float>(rank));
    world.broadcast({view(values)}, {.root = 4});
    EXPECT_THAT(values, Each(4.0f));
  });
  const auto times = [](std::size_t count) { return sends_about(count * kFloats * 4); };
  EXPECT_THAT(sent,
              testing::ElementsAre(times(0), times(0), times(2), times(2), times(1), times(0)));
}

TEST(Traffic, AgreeingTakesLogarithmicallyManyShortMessages) {
  for (const int host_count : {2, 5, 16}) {
    std::vector<int> hosts(2 * static_cast<std::size_t>(host_count));
    for (int rank = 0; rank < std::ssize(hosts); ++rank) hosts[rank] = rank / 2;
    const auto sent = traffic_of(hosts, [](const Group& world, int /*rank*/) {
      world.allreduce({}, {.name = std::string(1000, 'x')});
    });
    const std::size_t hops = std::bit_width(static_cast<unsigned>(host_count - 1));
    EXPECT_THAT(sent, Each(testing::Field(&Tally::messages, 2 * hops - 1)));
    EXPECT_THAT(sent, Each(testing::Field(&Tally::bytes, testing::Lt(1100 * hops))));
  }
}

TEST(Cluster, AnnouncementsLongerThanOneMessageArriveWhole) {
  const auto body = [](Runtime& runtime, int rank) {
    std::vector<std::array<int, 1>> values(40, {rank});
    std::vector<Pending> pending;
    for (int index = 0; index < 40; ++index) {
      const int which = (index + 7 * rank) % 40;
      pending.push_back(runtime.world().allreduce_async(
          {view(values[which])}, {fmt::format("{:4000}", which), ReduceOp::kSum}));
    }
    pending.clear();
    EXPECT_THAT(values, Each(std::array{10}));
  };
  run_job(5, body, {.staging_bytes = 1 << 16, .hosts = {0, 0, 1, 2, 3}});
}

TEST(Cluster, AnAverageInFloat16DoesNotOverflowOnItsWay) {
  const auto body = [](Runtime& runtime, int /*rank*/) {
    std::vector<float> values(2000, 60000.0f);
    runtime.world().allreduce({view(values)}, {.compression = Compression::kFloat16});
    EXPECT_THAT(values, Each(testing::FloatNear(60000.0f, 32.0f)));
  };
  run_job(4, body, {.hosts = {0, 0, 0, 1}});
}

TEST(Cluster, EveryRankNamesOneThatLeavesInTheMiddleOfATransfer) {
  for (int leaver = 0; leaver < 5; ++leaver) {
    const auto body = [&](Runtime& runtime, int rank) {
      std::vector<float> values(200'000);
      runtime.world().barrier();
      Pending pending = runtime.world().allreduce_async({view(values)});
      if (rank == leaver) {
        pending.wait_for(1ms);
        runtime.shutdown();
        return;
      }
      const auto go_on = [&] {
        pending.wait();
        runtime.world().barrier();
      };
      EXPECT_THAT(error_of<PeerLostError>(go_on), HasSubstr("has shut down"));
    };
    run_job(5, body, {.hosts = {0, 0, 1, 1, 2}});
  }
}

TEST(Cluster, NewsOfADepartureReachesRanksThatWereNotTold) {
  std::latch all_failed(23);
  const auto body = [&](Runtime& runtime, int rank) {
    if (rank == 5) return;
    EXPECT_THAT(error_of<PeerLostError>([&] { runtime.world().barrier(); }),
                HasSubstr("rank 5 has shut down"));
    all_failed.arrive_and_wait();
  };
  run_job(24, body, {.hosts = hosts_for(Layout::kPairs, 24)});
}

TEST(Cluster, AnEmptyAllreduceLeavesBlockingAndAsynchronousCallersInStep) {
  const auto body = [](Runtime& runtime, int rank) {
    for (int call = 0; call < 20; ++call) {
      if (rank == 1) {
        runtime.world().allreduce_async({}).wait();
      } else {
        std::this_thread::sleep_for(2ms);
        runtime.world().allreduce({});
      }
    }
    // Rank 0 leaves at once, with a count of tasks that must let this one finish on rank 1.
    std::array value{rank};
    runtime.world().broadcast({view(value)});
    EXPECT_EQ(value[0], 0);
  };
  for (int job = 0; job < 20; ++job) run_job(2, body, {.hosts = {0, 1}});
}

TEST(Cluster, CrossRanksCountTheHostsThatHaveTheLocalRank) {
  const auto placed = [](int rank) {
    const Placement at = place({0, 1, 1, 2, 2, 2, 1}, rank);
    return std::tuple(at.local_rank, at.local_size, at.cross_rank, at.cross_size);
  };
  EXPECT_EQ(placed(0), std::tuple(0, 1, 0, 3));
  EXPECT_EQ(placed(3), std::tuple(0, 3, 2, 3));
  EXPECT_EQ(placed(4), std::tuple(1, 3, 1, 2));
  EXPECT_EQ(placed(6), std::tuple(2, 3, 0, 2));
}

}  // namespace
}  // namespace roundel::test

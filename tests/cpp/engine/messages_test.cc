// Sends and receives, and the groups that members make and leave by themselves.

#include <array>
#include <latch>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "support/job.h"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<int> counting(std::size_t count, int first) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

ROUNDEL_IN_EVERY_LAYOUT(Messages);

// Every rank draws the same messages. Sends start in that order, and receives tag by tag, so many
// offers wait while later ones are met.
TEST_P(Messages, MeetTheirReceivesByPeerAndTagInCallOrderBesideCollectives) {
  struct Message {
    int from, to, tag;
    std::size_t count;
  };
  constexpr int kRanks = 4;
  std::mt19937 random(7);
  std::vector<Message> messages(300);
  for (Message& each : messages) {
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    // A packet of the tiny staging holds 52 or 54 numbers.
    each = {below(kRanks), below(kRanks), below(3), random() % std::array{3, 60, 900}[below(3)]};
  }
  run_job(kRanks, [&](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    std::map<int, std::vector<int>> sent;
    std::map<int, std::vector<int>> received;
    std::vector<Pending> started;
    for (int index = 0; index < std::ssize(messages); ++index) {
      const auto [from, to, tag, count] = messages[index];
      if (from != rank) continue;
      sent[index] = counting(count, 1000 * index);
      started.push_back(world.send_async(view(sent[index]), to, {.tag = tag}));
    }
    for (const int wanted : {2, 0, 1}) {
      for (int index = 0; index < std::ssize(messages); ++index) {
        const auto [from, to, tag, count] = messages[index];
        if (to != rank || tag != wanted) continue;
        received[index].resize(count);
        started.push_back(world.receive_async(view(received[index]), from, {.tag = tag}));
      }
      EXPECT_EQ(sum_over(world, 1), kRanks);
    }
    for (Pending& each : started) each.wait();
    for (const auto& [index, values] : received) {
      EXPECT_EQ(values, counting(messages[index].count, 1000 * index));
    }
  });
}

TEST_P(Messages, FromAnyRankNameTheirSenderAndOutlastRanksThatHaveEnded) {
  run_job(4, [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    std::vector<int> values = counting(500, rank);
    if (rank == 3) std::this_thread::sleep_for(100ms);
    if (rank > 0) return world.send(view(values), 0);
    std::vector<int> senders;
    for (int count = 0; count < 3; ++count) {
      senders.push_back(world.receive(view(values), kAnyRank));
      EXPECT_EQ(values, counting(500, senders.back()));
    }
    EXPECT_THAT(senders, testing::UnorderedElementsAre(1, 2, 3));
    EXPECT_THAT(error_of<PeerLostError>([&] { world.receive(view(values), kAnyRank); }),
                HasSubstr("receive from any rank cannot complete: rank "));
  });
}

TEST_P(Messages, ThatDoNotFitFailOnBothSidesAndWriteNothing) {
  run_job(2, [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    std::vector<int> values(rank == 0 ? 400 : 300, rank);
    std::vector<float> floats(400);
    const auto pass = [&](const TensorView& tensor) {
      if (rank == 0) return world.send(tensor, 1, {.tag = 5});
      world.receive(tensor, 0, {.tag = 5});
    };
    EXPECT_THAT(error_of<MismatchError>([&] { pass(view(values)); }),
                HasSubstr("with tag 5: rank 0 sends 400 elements of int32, but rank 1 receives "
                          "300 of int32"));
    EXPECT_THAT(values, testing::Each(rank));
    EXPECT_THAT(error_of<MismatchError>([&] { pass(rank == 0 ? view(values) : view(floats)); }),
                HasSubstr("receives 400 of float32"));
    EXPECT_THAT(error_of<UsageError>([&] { world.send(view(values), 2); }),
                HasSubstr("send to rank 2: that is not another of the ranks [0, 1]"));
    EXPECT_THAT(error_of<UsageError>([&] { world.send(view(values), 0, {.tag = -1}); }),
                HasSubstr("a tag is 0 or more"));
    values.resize(3);
    pass(view(values));
    EXPECT_THAT(values, ElementsAre(0, 0, 0));
    EXPECT_EQ(sum_over(world, 1), 2);
  });
}

TEST_P(Messages, NameARankThatFails) {
  run_job(3, [](Runtime& runtime, int rank) {
    if (rank == 2) return runtime.fail("out of memory");
    std::array value{0};
    const auto pass = [&] {
      if (rank == 0) return runtime.world().send(view(value), 2);
      runtime.world().receive(view(value), kAnyRank);
    };
    EXPECT_THAT(error_of<PeerLostError>(pass),
                AllOf(HasSubstr("cannot complete: rank 2"), HasSubstr("out of memory")));
  });
}

ROUNDEL_IN_EVERY_LAYOUT(MembersOwnGroups);

TEST_P(MembersOwnGroups, AreIndependentOfEachOtherAndOfProcessSets) {
  run_job(4, [](Runtime& runtime, int rank) {
    std::vector<Group> groups;
    for (const std::vector<int>& ranks :
         std::vector<std::vector<int>>{{3, 1}, {0, 1, 2}, {1, 3}, {2}, {0, 1, 2, 3}, {2, 3}}) {
      if (std::ranges::count(ranks, rank) > 0) groups.push_back(runtime.make_group(ranks));
    }
    groups.push_back(runtime.add_process_set({1, 3}));
    EXPECT_EQ(groups.back().id(), 1);
    if (!groups.back().included()) groups.pop_back();
    if (rank % 3 == 0) std::ranges::reverse(groups);

    std::vector<std::vector<int>> values;
    std::vector<Pending> started;
    for (const Group& group : groups) {
      std::vector<int>& own = values.emplace_back(600, group.id());
      started.push_back(group.allreduce_async({view(own)}, {.op = ReduceOp::kSum}));
    }
    for (std::size_t index = 0; index < groups.size(); ++index) {
      started[index].wait();
      EXPECT_THAT(values[index], testing::Each(groups[index].id() * groups[index].size()));
    }
    EXPECT_THAT(error_of<UsageError>([&] { runtime.make_group({(rank + 1) % 4}); }),
                HasSubstr("cannot make a group of the ranks"));
  });
}

TEST_P(MembersOwnGroups, KeepTheirMessagesApart) {
  run_job(2, [](Runtime& runtime, int rank) {
    const std::array groups{runtime.make_group({0, 1}), runtime.make_group({0, 1})};
    std::array first{1};
    std::array second{2};
    if (rank == 0) {
      const Pending earlier = groups[0].send_async(view(first), 1);
      return groups[1].send(view(second), 1);
    }
    groups[1].receive(view(first), 0);
    groups[0].receive(view(second), 0);
    EXPECT_THAT((std::array{first[0], second[0]}), ElementsAre(2, 1));
  });
}

TEST_P(MembersOwnGroups, CanBeLeftAfterTheLastOperationAndFailTheNext) {
  run_job(3, [](Runtime& runtime, int rank) {
    const Group group = runtime.make_group({0, 1, 2});
    std::vector<int> values(5000, 1);
    if (rank == 1) group.send(view(values), 2);
    if (rank == 2) group.receive(view(values), 1);
    group.allreduce({view(values)}, {.op = ReduceOp::kSum});
    EXPECT_THAT(values, testing::Each(3));
    if (rank == 2) group.leave("it is tired");
    const auto reason = HasSubstr("has left the group: it is tired");
    if (rank == 1) {
      EXPECT_THAT(error_of<PeerLostError>([&] { group.receive(view(values), 2); }), reason);
    }
    EXPECT_THAT(error_of<PeerLostError>([&] { group.barrier(); }), reason);
    EXPECT_EQ(sum_over(runtime.world(), 1), 3);
  });
}

TEST_P(MembersOwnGroups, TimeOutOnAWaitButNotOnAReceiveThatNobodyAwaits) {
  std::latch timed_out(1);
  run_job(2, [&](Runtime& runtime, int rank) {
    const Group group = runtime.make_group({0, 1});
    const Group other = runtime.make_group({0, 1});
    std::array value{rank};
    std::vector<int> many(1000);  // Too many for an announcement, which would serve a late rank.
    if (rank == 0) {
      group.set_timeout(200ms);
      other.set_timeout(200ms);
      Pending early = other.receive_async(view(value), 1);
      const bool on_one_host = runtime.count_hosts(group) == 1;
      EXPECT_THAT(
          error_of<PeerLostError>([&] { group.allreduce({view(many)}); }),
          HasSubstr(std::string("rank 0 reached the group's timeout of 0.2 s in allreduce") +
                    (on_one_host ? ". Missing ranks: 1" : "")));
      std::this_thread::sleep_for(300ms);
      timed_out.count_down();
      runtime.world().barrier();
      early.wait();
      EXPECT_THAT(error_of<PeerLostError>([&] { other.receive(view(value), 1); }),
                  HasSubstr("reached the group's timeout of 0.2 s in receive from rank 1"));
    } else {
      timed_out.wait();
      EXPECT_THAT(error_of<PeerLostError>([&] { group.allreduce({view(many)}); }),
                  HasSubstr("rank 0 reached the group's timeout"));
      other.send(view(value), 0);
      runtime.world().barrier();
    }
    EXPECT_EQ(sum_over(runtime.world(), value[0]), 2);
  });
}

ROUNDEL_IN_EVERY_LAYOUT(BitwiseOps);

TEST_P(BitwiseOps, FoldIntegersAndSkipARankThatHasJoined) {
  run_job(4, [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    const std::array<std::int16_t, 3> own{-0b1010, -0b0110, 0b0111};
    for (const std::size_t count : {1, 700}) {
      if (rank == 3) break;
      const auto fold = [&](ReduceOp op) {
        std::vector values(count, own.at(rank));
        world.allreduce({view(values)}, {.op = op});
        return values;
      };
      EXPECT_THAT(fold(ReduceOp::kBitwiseAnd), testing::Each(own[0] & own[1] & own[2]));
      EXPECT_THAT(fold(ReduceOp::kBitwiseOr), testing::Each(own[0] | own[1] | own[2]));
      EXPECT_THAT(fold(ReduceOp::kBitwiseXor), testing::Each(own[0] ^ own[1] ^ own[2]));
    }
    world.join();
    std::array flags{true, rank == 0};
    world.allreduce({view(flags)}, {.op = ReduceOp::kBitwiseXor});
    EXPECT_THAT(flags, ElementsAre(false, true));
    std::array real{1.0};
    EXPECT_THAT(
        error_of<UsageError>([&] { world.allreduce({view(real)}, {.op = ReduceOp::kBitwiseOr}); }),
        HasSubstr("BitwiseOr takes integers or bool"));
  });
}

}  // namespace
}  // namespace roundel::test

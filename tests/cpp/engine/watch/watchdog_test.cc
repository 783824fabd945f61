// Slow, deadlocked and silent ranks. Real processes and interpreters are in the Python suite.

#include <array>
#include <atomic>
#include <csignal>
#include <latch>
#include <random>
#include <set>
#include <thread>

#include "engine/watch/heartbeat.h"
#include "engine/watch/stall_detector.h"
#include "roundel/interpreter.h"
#include "support/job.h"
#include "support/memory_network.h"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

struct ScriptedInterpreter final : Interpreter {
  Inspection inspect(std::span<const int> /*waiting*/) override {
    return {"train.py:7", other_threads};
  }
  int unanswered_signal() override { return signal; }
  void run_signal_handlers() override {}

  std::vector<std::string> other_threads;
  std::atomic<int> signal = 0;
};

/// The watchdog's pace follows the warning time, so this makes it four times as quick.
JobOptions watched_by(const std::shared_ptr<Interpreter>& interpreter) {
  return {.configure = [interpreter](Config& config) {
    config.stall_warning = 2s;
    config.interpreter = interpreter;
  }};
}

ROUNDEL_IN_EVERY_LAYOUT(Watchdog);

TEST_P(Watchdog, OneLineNamesTheLateRank) {
  std::latch warned(3);
  testing::internal::CaptureStderr();
  const auto body = [&](Runtime& runtime, int rank) {
    if (rank == 2) warned.wait();
    Pending late = runtime.world().allreduce_async({}, {.name = "late"});
    if (rank == 2) return;
    EXPECT_FALSE(late.wait_for(2s));
    warned.count_down();
  };
  run_job(4, body, {.configure = [](Config& config) { config.stall_warning = 800ms; }});
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "roundel: rank 0: allreduce 'late' has waited 0.8 s. Missing ranks: 2\n");
}

TEST(Stall, IsNotBlamedOnARankThatIsAlwaysInAPoll) {
  const auto switchboard = std::make_shared<Switchboard>(3);
  std::latch gave_up(2);
  const auto body = [&](Runtime& runtime, int rank) {
    if (rank == 2) return gave_up.wait();
    if (rank == 0) switchboard->slow_rank = 0;
    EXPECT_THAT(error_of<PeerLostError>([&] { runtime.world().allreduce({}); }),
                HasSubstr("Missing ranks: 2"));
    switchboard->slow_rank = -1;
    gave_up.count_down();
  };
  run_job(3, body,
          {.hosts = {0, 1, 2}, .switchboard = switchboard, .configure = [](Config& config) {
             config.stall_shutdown = 2s;
           }});
}

TEST_P(Watchdog, AnOperationThatStallsPastTheLimitFailsAndSoDoesTheLateRank) {
  std::latch gave_up(1);
  const auto body = [&](Runtime& runtime, int rank) {
    if (rank == 1) gave_up.wait();
    std::vector<int> values(1000);
    EXPECT_THAT(error_of<PeerLostError>([&] { runtime.world().allreduce({view(values)}); }),
                HasSubstr("STALL_SHUTDOWN_TIME_SECONDS. Missing ranks: 1"));
    if (rank == 0) gave_up.count_down();
  };
  run_job(2, body, {.configure = [](Config& config) { config.stall_shutdown = 100ms; }});
}

TEST_P(Watchdog, ARanksFailureIsWhatAllTheOthersName) {
  run_job(4, [](Runtime& runtime, int rank) {
    const Group first = runtime.add_process_set({0, 1});
    const Group second = runtime.add_process_set({1, 2, 3});
    if (rank == 0) return runtime.fail("KeyError:\n'label'");
    // Ranks 2 and 3 need only rank 1, which leaves because of rank 0.
    EXPECT_THAT(error_of<PeerLostError>([&] { sum_over(rank == 1 ? first : second, 1); }),
                AllOf(HasSubstr("rank 0 on host "), HasSubstr(" failed: KeyError:\\x0a'label'")));
  });
}

// With a host each, the naps of the ranks that share this process would add up to computing.
TEST(Deadlock, ThroughTwoProcessSetsEndsTheJob) {
  const auto body = [](Runtime& runtime, int rank) {
    const Group pair = runtime.add_process_set({0, 2});
    EXPECT_THAT(error_of<PeerLostError>([&] { sum_over(rank == 2 ? pair : runtime.world(), 1); }),
                HasSubstr("the ranks are deadlocked: rank 2 waits for allreduce in process set 1 "
                          "at train.py:7; ranks 0, 1 wait for allreduce at train.py:7. If ranks"));
  };
  run_job(3, body, watched_by(std::make_shared<ScriptedInterpreter>()));
}

TEST(Deadlock, OfSendsAndReceivesNamesTheUnmatchedOnes) {
  const auto body = [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    std::array value{0};
    const auto pass = [&](int sent_tag) {
      if (rank == 0) return world.send(view(value), 1, {.tag = sent_tag});
      if (rank == 1) world.receive(view(value), kAnyRank, {.tag = 4});
    };
    pass(4);
    const Group side = rank > 0 ? runtime.make_group({1, 2}) : world;
    EXPECT_THAT(
        error_of<PeerLostError>([&] { rank == 2 ? side.barrier() : pass(3); }),
        AllOf(HasSubstr("deadlocked: rank 0 waits for send to rank 1 with tag 3 at train.py"),
              HasSubstr("rank 1 waits for receive from any rank with tag 4 at"),
              HasSubstr("rank 2 waits for barrier in group 0 of the ranks 1, 2 at")));
  };
  run_job(3, body, watched_by(std::make_shared<ScriptedInterpreter>()));
}

TEST(Deadlock, ThatAShortTimeoutWillEndIsOnlyReported) {
  testing::internal::CaptureStderr();
  const auto body = [](Runtime& runtime, int rank) {
    const Group group = runtime.make_group({0, 1});
    group.set_timeout(2500ms);
    if (rank == 0) {
      EXPECT_THAT(error_of<PeerLostError>([&] { group.barrier(); }), HasSubstr("timeout of 2.5 s"));
    }
    EXPECT_EQ(sum_over(runtime.world(), 1), 2);
  };
  run_job(2, body, watched_by(std::make_shared<ScriptedInterpreter>()));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("follows a group's timeout"));
}

TEST(Deadlock, IsNotSeenInAChainOfReceivesBehindASlowRank) {
  testing::internal::CaptureStderr();
  const auto body = [](Runtime& runtime, int rank) {
    std::array value{rank};
    if (rank == 0) std::this_thread::sleep_for(2800ms);
    if (rank > 0) runtime.world().receive(view(value), rank == 1 ? kAnyRank : 1);
    if (rank < 2) runtime.world().send(view(value), rank + 1);
    EXPECT_EQ(value[0], 0);
  };
  run_job(3, body, watched_by(std::make_shared<ScriptedInterpreter>()));
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("receive from any rank has waited 2 s. Missing ranks: 0"),
                    Not(HasSubstr("deadlock"))));
}

TEST(Deadlock, ThatAnotherThreadCouldResolveIsOnlyReported) {
  const auto interpreter = std::make_shared<ScriptedInterpreter>();
  interpreter->other_threads = {"helper"};
  testing::internal::CaptureStderr();
  const auto body = [](Runtime& runtime, int rank) {
    const std::jthread helper([&] {
      std::this_thread::sleep_for(3s);
      sum_over(runtime.world(), 1, rank == 0 ? "b" : "a");
    });
    EXPECT_EQ(sum_over(runtime.world(), 1, rank == 0 ? "a" : "b"), 2);
  };
  run_job(2, body, watched_by(interpreter));
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("seem to be deadlocked:\n  rank 0 waits for allreduce 'a' at train"),
                    HasSubstr("the thread 'helper' on rank 0 could still submit")));
}

TEST(Deadlock, IsNotSeenInAJoinThatAnOpenRoundHoldsBack) {
  const auto body = [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    if (rank == 2) std::this_thread::sleep_for(2500ms);
    Pending first = rank == 0 ? world.allreduce_async({}, {.name = "x"}) : Pending();
    if (rank == 0) std::this_thread::sleep_for(100ms);
    if (rank == 1) {
      EXPECT_EQ(sum_over(world, 1, "y"), 1);
    }
    world.join();
    first = {};
  };
  run_job(3, body, watched_by(std::make_shared<ScriptedInterpreter>()));
}

TEST(Signals, AWaitThatCannotBeInterruptedFailsSoThatTheHandlerCanRun) {
  const auto interpreter = std::make_shared<ScriptedInterpreter>();
  std::latch gave_up(1);
  const auto body = [&](Runtime& runtime, int rank) {
    if (rank == 1) {
      // A wait that began after the signal is spared, so a slow rank 0 needs another.
      for (int tick = 0; !gave_up.try_wait(); ++tick) {
        interpreter->signal = tick % 60 < 8 ? 0 : SIGTERM;
        std::this_thread::sleep_for(50ms);
      }
      return;
    }
    EXPECT_THAT(error_of<PeerLostError>([&] { runtime.world().barrier(); }),
                HasSubstr("rank 0 gave up waiting for barrier, in order to handle SIGTERM"));
    gave_up.count_down();
  };
  run_job(2, body, watched_by(interpreter));
}

TEST(Heartbeat, NamesARankThatIsCutOffButNotOneThatIsSlowOrHasLeft) {
  const auto switchboard = std::make_shared<Switchboard>(4);
  std::latch named(2);
  testing::internal::CaptureStderr();
  const auto body = [&](Runtime& runtime, int rank) {
    const Group rest = runtime.add_process_set({0, 1, 3});
    if (rank == 2) return;
    if (rank == 1) std::this_thread::sleep_for(2s);
    EXPECT_EQ(sum_over(rest, 1), 3);
    if (rank == 3) {
      switchboard->cut_off(3);
      return named.wait();
    }
    EXPECT_THAT(error_of<PeerLostError>([&] { rest.barrier(); }),
                HasSubstr("rank 3 has sent no heartbeat for 1 s"));
    named.count_down();
  };
  // This network still carries farewells, so rank 3 must not be the first to give up.
  const auto configure = [](Config& config) {
    config.peer_timeout = config.placement.rank == 3 ? 2500ms : 1s;
  };
  run_job(4, body, {.hosts = {0, 1, 2, 3}, .switchboard = switchboard, .configure = configure});
  EXPECT_THAT(testing::internal::GetCapturedStderr(), Not(HasSubstr("rank 2 has sent")));
}

TEST(Heartbeat, ASuspendedJobIsNotSilent) {
  watch::Heartbeats heartbeats(0, 2);
  EXPECT_EQ(heartbeats.age(1h, 60s), std::nullopt);
  heartbeats.heard(1);
  for (int second = 1; second < 60; ++second) ASSERT_EQ(heartbeats.age(1s, 60s), std::nullopt);
  EXPECT_EQ(heartbeats.age(1s, 60s), 1);
}

TEST(Heartbeat, NeighboursAreMutualAndFew) {
  for (const int size : {1, 2, 3, 7, 64, 500}) {
    for (int rank = 0; rank < size; ++rank) {
      const std::vector<int> neighbours = watch::neighbours_of(rank, size);
      ASSERT_LE(neighbours.size(), 18U);
      ASSERT_EQ(neighbours.empty(), size == 1);
      for (const int other : neighbours) {
        ASSERT_THAT(watch::neighbours_of(other, size), testing::Contains(rank));
      }
    }
  }
}

/// By rank: the (set, name) of each operation that it is blocked on. None if it is running.
using Waits = std::vector<std::set<std::pair<int, std::uint64_t>>>;

/// Plays the job out in the kindest way: a running rank submits whatever anybody waits for.
bool somebody_waits_for_ever(Waits waits, const std::vector<std::vector<int>>& sets) {
  const auto can_end = [&](const std::pair<int, std::uint64_t>& operation) {
    return std::ranges::all_of(sets[operation.first], [&](int member) {
      return waits[member].empty() || waits[member].contains(operation);
    });
  };
  for (std::size_t turn = 0; turn < waits.size(); ++turn) {
    for (auto& own : waits) {
      if (std::ranges::any_of(own, can_end)) own.clear();
    }
  }
  return !std::ranges::all_of(waits, [](const auto& own) { return own.empty(); });
}

watch::Status status_of(int rank, const Waits& waits, const std::vector<std::vector<int>>& sets) {
  watch::Status status{.activity = watch::Activity::kStuck};
  for (int set = 0; set < std::ssize(sets); ++set) {
    if (std::ranges::count(sets[set], rank) == 0) continue;
    watch::Backlog& backlog = status.backlogs.emplace_back(watch::Backlog{.set = set});
    for (const auto& [its_set, name] : waits[rank]) {
      if (its_set == set) backlog.keys.push_back(name);
    }
  }
  std::string note;
  put_status(note, status);
  Reader reader(note);
  return watch::read_status(reader);
}

TEST(StallDetector, EndsExactlyTheJobsInWhichSomebodyWouldWaitForEver) {
  const std::vector<std::vector<int>> sets{{0, 1, 2, 3}, {0, 1}, {1, 2}, {0, 2, 3}};
  const Config config;
  std::minstd_rand random(7);
  std::array<int, 2> outcomes{};
  for (int trial = 0; trial < 2000; ++trial) {
    Waits waits(4);
    for (auto left = random() % 7; left > 0; --left) {
      const auto set = static_cast<int>(random() % sets.size());
      waits[sets[set][random() % sets[set].size()]].emplace(set, random() % 2);
    }
    watch::StallDetector detector(config, [&](int set) { return sets[set]; }, 1s);
    const watch::StallDetector::Clock::time_point now(1h);
    for (int rank = 0; rank < 4; ++rank) {
      if (!waits[rank].empty()) detector.hear(rank, status_of(rank, waits, sets), now);
    }
    ASSERT_FALSE(detector.review(now).verdict);
    const bool ended = detector.review(now + 2s).verdict.has_value();
    ASSERT_EQ(ended, somebody_waits_for_ever(waits, sets)) << testing::PrintToString(waits);
    ++outcomes.at(ended ? 1 : 0);
  }
  EXPECT_THAT(outcomes, testing::Each(testing::Gt(200)));
}

TEST(StallDetector, ListsRanksBriefly) {
  EXPECT_EQ(watch::list_ranks({0, 1, 2, 3, 7, 9, 10}), "0-3, 7, 9, 10");
  EXPECT_EQ(watch::list_ranks({0, 2, 4, 6, 8, 10, 12, 14, 16, 18}),
            "0, 2, 4, 6, 8, 10, 12, 14 and 2 more");
}

}  // namespace
}  // namespace roundel::test

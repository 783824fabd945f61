// Who makes progress, and in what order: threads, process sets, barriers and joins.

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <latch>
#include <thread>

#include <fmt/core.h>

#include "support/job.h"
#include "support/reference.h"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

const ReduceOptions kSum{.op = ReduceOp::kSum};

ROUNDEL_IN_EVERY_LAYOUT(Scheduling);

TEST_P(Scheduling, AnOperationAndABarrierCompleteInOppositeOrders) {
  run_job(2, [](Runtime& runtime, int rank) {
    std::vector<int> values(1000, rank + 1);
    if (rank == 1) runtime.world().barrier();
    Pending sum = runtime.world().allreduce_async({view(values)}, kSum);
    if (rank == 0) runtime.world().barrier();
    sum.wait();
    EXPECT_THAT(values, Each(3));
  });
}

TEST_P(Scheduling, ABarrierHoldsEverybodyUntilTheLastArrives) {
  std::atomic<int> arrived = 0;
  run_job(4, [&](Runtime& runtime, int /*rank*/) {
    for (int round = 1; round <= 100; ++round) {
      ++arrived;
      runtime.world().barrier();
      ASSERT_GE(arrived, 4 * round);
    }
  });
}

TEST_P(Scheduling, TheProgressThreadNeedsNoFurtherCall) {
  run_job(3, [](Runtime& runtime, int rank) {
    std::vector<float> values(1000, static_cast<float>(rank));
    std::promise<bool> succeeded;
    std::future<bool> outcome = succeeded.get_future();
    Pending pending = runtime.world().start(
        {.operands = {{values.data(), values.data(), DType::kFloat32, {1000}}},
         .on_done = [&](Result&, const std::exception_ptr& error) {
           succeeded.set_value(!error);
         }});
    EXPECT_TRUE(outcome.get());
    EXPECT_THAT(values, Each(1.0f));
  });
}

TEST_P(Scheduling, AnImpatientCallerLeavesTheRestToTheProgressThread) {
  std::latch gave_up(1);
  run_job(2, [&](Runtime& runtime, int rank) {
    if (rank == 1) {
      gave_up.wait();
      runtime.world().barrier();
      return;
    }
    Pending barrier = runtime.world().attempt({.collective = Collective::kBarrier}, 1ms);
    EXPECT_FALSE(barrier.wait_for(2ms));
    gave_up.count_down();
    while (!barrier.done()) std::this_thread::yield();
    EXPECT_NO_THROW(barrier.wait());
    EXPECT_THROW(barrier.wait(), UsageError);
  });
}

TEST_P(Scheduling, ProcessSetsInACycleDoNotDeadlock) {
  run_job(3, [](Runtime& runtime, int rank) {
    const std::array sets{runtime.add_process_set({0, 1}), runtime.add_process_set({1, 2}),
                          runtime.add_process_set({2, 0})};
    for (int round = 0; round < 20; ++round) {
      std::vector<int> with_next(2000, rank);
      std::vector<int> with_previous(2000, rank);
      Pending next = sets[rank].allreduce_async({view(with_next)}, kSum);
      sets[(rank + 2) % 3].allreduce({view(with_previous)}, kSum);
      next.wait();
      ASSERT_THAT(with_next, Each(rank + (rank + 1) % 3));
      ASSERT_THAT(with_previous, Each(rank + (rank + 2) % 3));
    }
  });
}

TEST_P(Scheduling, SeveralThreadsOfARankBlockAtOnce) {
  run_job(2, [](Runtime& runtime, int rank) {
    run_threads(4, [&](int thread) {
      for (int round = 0; round < 200; ++round) {
        std::vector<int> values(round % 2 == 0 ? 1 : 300, rank + round * thread);
        runtime.world().allreduce({view(values)},
                                  {fmt::format("thread {}", thread), ReduceOp::kSum});
        ASSERT_THAT(values, Each(1 + 2 * round * thread));
      }
    });
  });
}

// A small blocking allreduce has a shortcut, which compares messages of equal length byte by byte.
TEST_P(Scheduling, SmallOperationsThatOnlyLookAlikeAreNotConfused) {
  run_job(2, [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    for (int round = 0; round < 300; ++round) {
      std::array first{10 * (rank + 1)};
      Pending pending =
          world.attempt({.name = rank == 0 ? "a" : "b",
                         .operands = {{first.data(), first.data(), DType::kInt32, {1}}},
                         .op = ReduceOp::kSum},
                        0ns);
      ASSERT_EQ(sum_over(world, rank + 1, rank == 0 ? "b" : "a"), rank == 0 ? 21 : 12);
      pending.wait();
      ASSERT_EQ(first[0], rank == 0 ? 12 : 21);

      const TensorView either{first.data(), rank == 0 ? DType::kInt32 : DType::kFloat32, {1}};
      ASSERT_THROW(world.allreduce({either}), MismatchError);
    }
  });
}

TEST_P(Scheduling, OperationsWithoutNamesPairInCallOrder) {
  run_job(3, [](Runtime& runtime, int rank) {
    std::vector<std::array<int, 1>> values(300);
    std::vector<Pending> pending;
    for (int index = 0; index < 300; ++index) {
      values[index] = {index};
      pending.push_back(runtime.world().allreduce_async({view(values[index])}, kSum));
      if (rank == 0) pending.back().wait();
    }
    pending.clear();
    for (int index = 0; index < 300; ++index) ASSERT_EQ(values[index][0], 3 * index);
  });
}

TEST_P(Scheduling, RemovingASetFinishesWhatMatchedAndFailsTheRest) {
  run_job(3, [](Runtime& runtime, int rank) {
    for (int id = 1; id <= 5; ++id) {
      const Group pair = runtime.add_process_set({0, 1});
      ASSERT_EQ(pair.id(), id);
      std::vector<int> values(5000, 1);
      Pending matched = rank < 2 ? pair.allreduce_async({view(values)}, kSum) : Pending();
      Pending lonely = rank == 0 ? pair.allreduce_async({}, {.name = "lonely"}) : Pending();
      runtime.remove_process_set(pair);
      EXPECT_FALSE(runtime.find_process_set(id));
      if (rank == 2) continue;
      matched.wait();
      EXPECT_THAT(values, Each(2));
      EXPECT_THAT(error_of<UsageError>([&] { rank == 0 ? void(lonely.wait()) : pair.barrier(); }),
                  HasSubstr("was removed"));
    }
  });
}

ROUNDEL_IN_EVERY_LAYOUT(Join);

TEST_P(Join, JoinedRanksFeedZerosAndTheAverageStillDividesByAll) {
  run_job(3, [](Runtime& runtime, int rank) {
    for (int epoch = 0; epoch < 3; ++epoch) {
      // Rank r has 2r steps, alternately small enough to ride in an announcement and not.
      for (int step = 0; step < 2 * rank; ++step) {
        std::vector<float> values(step % 2 == 0 ? 2 : 900, 3.0f);
        runtime.world().allreduce({view(values)}, {.compression = static_cast<Compression>(epoch)});
        ASSERT_THAT(values, Each(step < 2 ? 2.0f : 1.0f));
      }
      EXPECT_EQ(runtime.world().join(), 2);
      EXPECT_EQ(sum_over(runtime.world(), 1), 3);
    }
  });
}

/// Ranks 1 and 2 of four reduce, so that each layout has its own mix of joined ranks on a host.
void expect_result_of_the_two_active(const Group& world, Request request, DType dtype,
                                     std::size_t count) {
  // Few and small, so that no scaling or product is rounded, wherever the hosts divide the ranks.
  const bool has_negatives = represent(dtype, -1) < 0;
  std::vector<Numbers> inputs(2, Numbers(count));
  for (std::size_t i = 0; i < count; ++i) {
    for (std::size_t member = 0; member < 2; ++member) {
      const auto whole = static_cast<Number>((i + member * (i / 5 + 1)) % 5);
      inputs[member][i] =
          dtype == DType::kBool ? std::min(whole, 1.0L) : whole - (has_negatives ? 2 : 0);
    }
  }
  Bytes values = encode(dtype, inputs[world.rank() - 1]);
  request.operands = {{values.data(), values.data(), dtype, {static_cast<std::int64_t>(count)}}};
  world.run(request);
  EXPECT_EQ(decode(dtype, values.data(), count), reduce_serially(request, dtype, inputs))
      << to_string(request.op) << " of " << count << " " << to_string(dtype) << ", prescale "
      << request.prescale << ", compression " << to_string(request.compression);
}

TEST_P(Join, JoinedRanksChangeNoMinimumMaximumOrProduct) {
  run_job(4, [](Runtime& runtime, int rank) {
    for (int type = 0; type < kDTypeCount && (rank == 1 || rank == 2); ++type) {
      const auto dtype = static_cast<DType>(type);
      std::vector<Request> requests{{}};
      if (dtype != DType::kBool) requests.push_back({.prescale = 0.5, .postscale = 2});
      if (represent(dtype, -1) < 0) requests.push_back({.prescale = -2, .postscale = -1});
      if (is_floating(dtype)) {
        requests.push_back({.prescale = 0});
        requests.push_back({.compression = Compression::kFloat16});
        requests.push_back({.prescale = -0.5, .compression = Compression::kBfloat16});
      }
      for (Request& request : requests) {
        for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
          request.op = op;
          // One rides in its announcement, and the other does not.
          expect_result_of_the_two_active(runtime.world(), request, dtype, 25);
          expect_result_of_the_two_active(runtime.world(), request, dtype, 600 / size_of(dtype));
        }
      }
    }
    runtime.world().join();
  });
}

TEST_P(Join, OnlyAllreduceBarrierAndAForgivingAllgatherRunMeanwhile) {
  run_job(2, [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    if (rank == 0) {
      std::array values{3.0f, 4.0f};
      const auto refused = HasSubstr("rank 1 has called join()");
      EXPECT_THAT(error_of<MismatchError>([&] { world.broadcast({view(values)}); }), refused);
      EXPECT_THAT(error_of<MismatchError>([&] { return world.allgather({view(values)}); }),
                  refused);
      EXPECT_THAT(error_of<MismatchError>([&] { return world.alltoall({view(values)}); }), refused);
      EXPECT_THAT(error_of<MismatchError>([&] { return world.reducescatter({view(values)}); }),
                  refused);
      world.barrier();
      world.allreduce({view(values)}, {.op = ReduceOp::kAdasum});
      const Result gathered =
          world.run({.collective = Collective::kAllgather,
                     .operands = {{values.data(), nullptr, DType::kFloat32, {2}}},
                     .skip_joined = true});
      EXPECT_THAT(gathered.outputs[0].values<float>(), ElementsAre(3.0f, 4.0f));
    }
    EXPECT_EQ(world.join(), 0);
  });
}

TEST_P(Join, WhatWasSubmittedBeforeCountsAndWhatComesAfterWaits) {
  run_job(2, [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    if (rank == 1) {
      EXPECT_EQ(sum_over(world, 1, "after"), 1);
      EXPECT_EQ(sum_over(world, 1, "before"), 11);
      world.join();
      EXPECT_EQ(sum_over(world, 2, "after"), 22);
      return;
    }
    std::array before{10};
    std::array after{20};
    Pending first = world.allreduce_async({view(before)}, {"before", ReduceOp::kSum});
    const Pending joined = world.join_async();
    world.allreduce({view(after)}, {"after", ReduceOp::kSum});
    first.wait();
    EXPECT_EQ(before[0], 11);
    EXPECT_EQ(after[0], 22);
  });
}

ROUNDEL_IN_EVERY_LAYOUT(Adasum);

TEST_P(Adasum, AveragesParallelVectorsAndAddsOrthogonalOnes) {
  run_job(4, [](Runtime& runtime, int rank) {
    std::array parallel{1.0, 2.0};
    std::array<double, 4> orthogonal{};
    orthogonal[rank] = rank + 1;
    // The first pair cancels, and must then count as zero, not as rounding noise.
    const double sign = rank == 1 ? -1 : 1;
    std::array cancelling = rank < 2 ? std::array{sign * 0.1, sign * 0.7} : std::array{5.0, 3.0};
    runtime.world().allreduce({view(parallel), view(orthogonal), view(cancelling)},
                              {.op = ReduceOp::kAdasum});
    EXPECT_THAT(parallel, ElementsAre(1.0, 2.0));
    EXPECT_THAT(orthogonal, ElementsAre(1.0, 2.0, 3.0, 4.0));
    EXPECT_THAT(cancelling, testing::Pointwise(testing::DoubleNear(1e-12), {5.0, 3.0}));
  });
}

}  // namespace
}  // namespace roundel::test

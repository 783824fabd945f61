// The rules for several communicators on one GPU, which the double enforces.

#include <algorithm>
#include <latch>
#include <numeric>
#include <random>

#include "transport/device/user.h"

namespace roundel::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
constexpr DType kFloat = DType::kFloat32;

TEST(GpuSets, LaunchInOneOrderHoweverTheRanksUseThem) {
  run_gpu_job(3, [](Runtime& runtime, int rank, GpuUser& user) {
    // The pairs form a ring, so no two ranks can settle the order between themselves.
    std::vector groups{runtime.world(), runtime.add_process_set({0, 1}),
                       runtime.add_process_set({1, 2}), runtime.add_process_set({0, 2})};
    std::erase_if(groups, [](const Group& group) { return !group.included(); });
    std::mt19937 random(rank);
    for (int step = 0; step < 12; ++step) {
      std::ranges::shuffle(groups, random);
      std::vector<TensorView> tensors;
      std::vector<Pending> pending;
      for (const Group& group : groups) {
        tensors.push_back(user.produce(kFloat, {1.0L * step + rank}));
        pending.push_back(
            group.allreduce_async({tensors.back()}, {.op = ReduceOp::kSum, .cuda = user.stream()}));
      }
      for (std::size_t index = 0; index < groups.size(); ++index) {
        pending[index].wait();
        const std::vector<int>& ranks = groups[index].ranks();
        const int sum = std::reduce(ranks.begin(), ranks.end(), step * groups[index].size());
        EXPECT_THAT(user.consume(tensors[index]), ElementsAre(sum));
      }
    }
    EXPECT_EQ(user.groups(), 36);
  });
}

TEST(GpuSets, AnOperationThatWaitsForAPeerHoldsUpNoOtherSet) {
  run_gpu_job(3, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group pair = runtime.add_process_set({0, 1});
    const TensorView tensor = user.produce(kFloat, {rank + 1.0L});
    Pending early;
    if (rank == 0) early = pair.allreduce_async({tensor}, {.cuda = user.stream()});
    EXPECT_EQ(sum_on_gpus(runtime.world(), user, 2), 6);
    if (rank == 1) pair.allreduce({tensor}, {.cuda = user.stream()});
    if (rank == 0) early.wait();
    EXPECT_THAT(user.consume(tensor), ElementsAre(rank == 2 ? 3 : 1.5));
  });
}

TEST(GpuSets, AreAbortedTogether) {
  std::latch launched(3);
  std::latch freed(1);
  testing::internal::CaptureStderr();
  run_gpu_job(3, [&](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    const Group pair = runtime.add_process_set({0, 1});
    sum_on_gpus(world, user, 1);
    if (pair.included()) sum_on_gpus(pair, user, 1);
    // Rank 1's parts never run, so rank 0 has a kernel of each set that would wait for ever.
    if (rank == 1) gpu_double_freeze(user.stream().handle, true);
    const TensorView tensor = user.produce(kFloat, {1});
    world.allreduce({tensor}, {.cuda = user.stream()});
    if (pair.included()) pair.allreduce({tensor}, {.cuda = user.stream()});
    launched.arrive_and_wait();
    if (rank == 1) {
      runtime.fail("it has had enough");
      freed.wait();
      gpu_double_freeze(user.stream().handle, false);
    }
    static_cast<void>(user.consume(tensor));
    if (rank == 0) {
      EXPECT_THAT(error_of<Error>([&] { pair.barrier(); }), HasSubstr("it has had enough"));
      freed.count_down();
    }
    EXPECT_EQ(gpu_double_communicators(rank), 0);
  });
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("its outputs are not valid"));
}

TEST(GpuSets, OneThatIsRemovedIsFreedOnceNoKernelIsLeft) {
  run_gpu_job(3, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    const Group pair = runtime.add_process_set({0, 1});
    sum_on_gpus(world, user, 1);
    if (pair.included()) sum_on_gpus(pair, user, 1);

    gpu_double_freeze(user.stream().handle, true);
    const TensorView tensor = user.produce(kFloat, {1.0L * rank});
    world.allreduce({tensor}, {.cuda = user.stream()});
    runtime.remove_process_set(pair);
    gpu_double_freeze(user.stream().handle, false);
    EXPECT_THAT(user.consume(tensor), ElementsAre(1));

    EXPECT_EQ(sum_on_gpus(world, user, 2), 6);
    EXPECT_EQ(gpu_double_communicators(rank), 1);
  });
}

}  // namespace
}  // namespace roundel::test

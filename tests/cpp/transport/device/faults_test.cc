#include <array>
#include <latch>
#include <stdexcept>

#include "transport/device/user.h"

namespace roundel::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
constexpr DType kFloat = DType::kFloat32;
constexpr int kSystemError = 2;

TEST(GpuFaults, RanksMustAgreeOnTheDevice) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    std::array on_host{1.0F};
    const auto call = [&] {
      if (rank == 0) return runtime.world().allreduce({view(on_host)});
      runtime.world().allreduce({user.produce(kFloat, {1})}, {.cuda = user.stream()});
    };
    EXPECT_THAT(error_of<MismatchError>(call),
                HasSubstr("the device: rank 0 has the CPU, rank 1 has a GPU"));
    EXPECT_EQ(sum_on_gpus(runtime.world(), user, 1), 2);
  });
}

TEST(GpuFaults, StreamsThatCannotBeUsedAreRefused) {
  run_gpu_job(1, [](Runtime& runtime, int, GpuUser& user) {
    const TensorView tensor = user.produce(kFloat, {1});
    const auto error_on = [&](std::optional<CudaStream> stream) {
      return error_of<UsageError>([&] {
        runtime.world().run(
            {.operands = {{tensor.data, tensor.data, kFloat, {1}, {}, Memory::kCuda}},
             .cuda = stream});
      });
    };
    EXPECT_THAT(error_on(std::nullopt), HasSubstr("needs a stream"));
    EXPECT_THAT(error_on(CudaStream{-1}), HasSubstr("-1 is not a GPU's number"));
    EXPECT_THAT(error_on(CudaStream{8}), HasSubstr("GPU 8 cannot be used: cuDeviceGet failed"));
    EXPECT_THAT(error_on(CudaStream{0, reinterpret_cast<void*>(2)}), HasSubstr("PerThread"));
    gpu_double_capture(user.stream().handle, true);
    EXPECT_THAT(error_on(user.stream()), HasSubstr("captured in a CUDA graph"));
    gpu_double_capture(user.stream().handle, false);
    EXPECT_EQ(sum_on_gpus(runtime.world(), user, 1), 1);
  });
}

TEST(GpuFaults, AnOutputThatCannotBeAllocatedFailsOneRankOnly) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    const TensorView tensor = user.produce(kFloat, {rank + 1.0L});
    Request request{.collective = Collective::kAllgather,
                    .operands = {{tensor.data, nullptr, kFloat, {1}, {}, Memory::kCuda}},
                    .cuda = user.stream()};
    if (rank == 0) {
      request.allocate = [](std::size_t, const Shape&) -> void* {
        throw std::length_error("full");
      };
      EXPECT_EQ(error_of<std::length_error>([&] { return runtime.world().run(request); }), "full");
    } else {
      EXPECT_THAT(user.consume(runtime.world().run(request).cuda_outputs.at(0)), ElementsAre(1, 2));
    }
    EXPECT_EQ(sum_on_gpus(runtime.world(), user, 1), 2);
  });
}

TEST(GpuFaults, AllUseTheHostIfOneCannotConnect) {
  gpu_double_break_nccl(1, kSystemError);
  testing::internal::CaptureStderr();
  run_gpu_job(3, [](Runtime& runtime, int rank, GpuUser& user) {
    EXPECT_EQ(sum_on_gpus(runtime.world(), user, rank), 3);
    EXPECT_EQ(sum_on_gpus(runtime.world(), user, 2), 6);
    EXPECT_EQ(user.groups(), 0);
  });
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::ContainsRegex("slower than NCCL: on rank 1, .* NCCL error 2"));
  gpu_double_break_nccl(1, 0);
}

TEST(GpuFaults, AnErrorInNcclEndsTheWaitOfEveryGpu) {
  std::latch launched(2);
  std::latch survivor_has_failed(1);
  testing::internal::CaptureStderr();
  run_gpu_job(2, [&](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    sum_on_gpus(world, user, 1);
    // Rank 1's part never runs, so that rank 0's GPU would wait for ever.
    if (rank == 1) gpu_double_freeze(user.stream().handle, true);
    const TensorView tensor = user.produce(kFloat, {1});
    Pending late = world.allreduce_async({tensor}, {.name = "late", .cuda = user.stream()});
    world.allreduce({user.produce(kFloat, {1})}, {.cuda = user.stream()});
    launched.arrive_and_wait();
    if (rank == 1) {
      gpu_double_break_nccl(1, kSystemError);
      survivor_has_failed.wait();
      EXPECT_THAT(error_of<Error>([&] { world.barrier(); }), HasSubstr("NCCL error 2"));
      gpu_double_freeze(user.stream().handle, false);
    } else {
      // No call into Roundel is needed for the stream to move again.
      static_cast<void>(user.consume(tensor));
      EXPECT_THAT(error_of<PeerLostError>([&] { world.barrier(); }), HasSubstr("rank 1"));
      survivor_has_failed.count_down();
    }
    EXPECT_THAT(error_of<Error>([&] { return late.wait(); }), HasSubstr("'late' was aborted"));
    static_cast<void>(user.consume(tensor));
  });
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("its outputs are not valid"));
  gpu_double_break_nccl(1, 0);
}

TEST(GpuFaults, ARankThatShutsDownFirstLetsItsGpuFinish) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    // Longer than the time that a set which is being closed gives its GPU.
    if (rank == 1) gpu_double_pause(user.stream().handle, 3500);
    const TensorView tensor = user.produce(kFloat, {rank + 1.0L});
    runtime.world().allreduce({tensor}, {.cuda = user.stream()});
    if (rank == 1) runtime.shutdown();
    EXPECT_THAT(user.consume(tensor), ElementsAre(1.5));
  });
}

TEST(GpuFaults, StagingNoticesAPeerThatLeavesWhileTheGpuIsBusy) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    gpu_double_freeze(user.stream().handle, true);
    Pending pending = runtime.world().allreduce_async({user.produce(DType::kInt16, {1})},
                                                      {.cuda = user.stream()});
    if (rank == 1) {
      EXPECT_FALSE(pending.wait_for(std::chrono::milliseconds(50)));
      runtime.shutdown();
    } else {
      EXPECT_THAT(error_of<PeerLostError>([&] { return pending.wait(); }), HasSubstr("rank 1"));
    }
    gpu_double_freeze(user.stream().handle, false);
  });
}

}  // namespace
}  // namespace roundel::test

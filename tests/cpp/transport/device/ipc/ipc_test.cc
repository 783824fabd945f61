#include <algorithm>
#include <cmath>
#include <latch>
#include <limits>

#include "support/random_job.h"
#include "transport/device/ipc/plan.h"
#include "transport/device/user.h"

namespace roundel::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
constexpr DType kFloat = DType::kFloat32;

JobOptions with_staging(std::size_t bytes) {
  return {.configure = [bytes](Config& config) { config.gpu_staging_bytes = bytes; }};
}

class Ipc : public testing::Test {
 protected:
  void SetUp() override { gpu_double_set_ipc(GpuDoubleIpc::kBetweenThreads); }
  void TearDown() override { gpu_double_set_ipc(GpuDoubleIpc::kBetweenProcesses); }

  /// All ranks are on GPU 0.
  static void run(int size, const std::function<void(Runtime&, int rank, GpuUser&)>& body,
                  const JobOptions& options = with_staging(4096)) {
    run_job(
        size,
        [&](Runtime& runtime, int rank) {
          GpuUser user(0);
          body(runtime, rank, user);
        },
        options);
  }
};

/// Its tensors start anywhere that their type allows.
class GpuStore final : public TensorStore {
 public:
  [[nodiscard]] std::optional<CudaStream> stream() const override { return user_.stream(); }
  void* put(DType dtype, const Numbers& values) override {
    const std::size_t skipped = 1 + puts_++ % 5;
    Numbers padded(skipped);
    padded.insert(padded.end(), values.begin(), values.end());
    return static_cast<std::byte*>(user_.produce(dtype, padded).data) + skipped * size_of(dtype);
  }
  [[nodiscard]] Bytes get(const void* data, std::size_t bytes) const override {
    return user_.read(data, bytes);
  }

 private:
  GpuUser user_{0};
  std::size_t puts_ = 0;
};

void check_on_one_gpu(int size, unsigned seed, int cases, std::int64_t most_rows,
                      std::size_t staging_bytes) {
  const std::uint64_t before = ipc_launches();
  check_random_job(size, seed, cases, most_rows, with_staging(staging_bytes),
                   [](int /*rank*/) { return std::make_unique<GpuStore>(); });
  EXPECT_EQ(ipc_launches() > before, size > 1);
}

// NOLINTNEXTLINE(misc-multiple-inheritance): how GoogleTest gives a fixture parameters.
class IpcRanks : public Ipc, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(, IpcRanks, testing::Values(1, 2, 3, 4),
                         testing::PrintToStringParamName());

TEST_P(IpcRanks, MatchTheReferenceThroughTinyInboxes) {
  check_on_one_gpu(GetParam(), 10 * GetParam(), 50, 50, 1024);
  check_on_one_gpu(GetParam(), 10 * GetParam() + 1, 20, 50, 1024);
}

TEST_P(IpcRanks, MatchTheReferenceOverSeveralBlocksOfThreads) {
  check_on_one_gpu(GetParam(), 10 * GetParam() + 2, 12, 5000, Config().gpu_staging_bytes);
}

TEST_F(Ipc, GivesTheHostsBitsAtTheEdgesOfEachType) {
  run(3, [](Runtime& runtime, int rank, GpuUser& user) {
    const Number infinity = std::numeric_limits<Number>::infinity();
    for (int type = 1; type < kDTypeCount; ++type) {
      const auto dtype = static_cast<DType>(type);
      const Number top = std::ldexp(Number{1}, static_cast<int>(8 * size_of(dtype)) - 1);
      Numbers values{top - 1, top - 1 - rank, top + rank, -1, rank - 1.0L, 3};
      if (is_floating(dtype)) {
        values = {-0.0L, 65504, 0x1p-24L * rank, 0x1p-140L, rank == 1 ? infinity : 257, -infinity};
      }
      for (Number& value : values) value = represent(dtype, value);
      for (const ReduceOptions& options :
           std::vector<ReduceOptions>{{},
                                      {.op = ReduceOp::kSum, .compression = Compression::kFloat16},
                                      {.prescale = -1.5, .postscale = 3},
                                      {.op = ReduceOp::kMin, .postscale = 0.3}}) {
        Bytes on_host = encode(dtype, values);
        runtime.world().allreduce({{on_host.data(), dtype, {std::ssize(values)}}}, options);
        const TensorView on_gpu = user.produce(dtype, values);
        ReduceOptions with_stream = options;
        with_stream.cuda = user.stream();
        runtime.world().allreduce({on_gpu}, with_stream);
        EXPECT_EQ(user.read(on_gpu.data, on_host.size()), on_host) << to_string(dtype);
      }
    }
  });
}

TEST_F(Ipc, KeepsANanWhoeverHasIt) {
  run(2, [](Runtime& runtime, int rank, GpuUser& user) {
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax}) {
      Numbers values{1, 1};
      values[rank] = std::nanl("");
      const TensorView tensor = user.produce(kFloat, values);
      runtime.world().allreduce(
          {tensor}, {.op = op, .compression = Compression::kBfloat16, .cuda = user.stream()});
      for (const Number value : user.consume(tensor)) EXPECT_TRUE(std::isnan(value));
    }
  });
}

TEST_F(Ipc, GetsTheIdentityFromARankThatHasJoined) {
  run(3, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    sum_on_gpus(world, user, 1);
    const std::uint64_t before = ipc_launches();
    const auto reduced = [&](ReduceOp op, DType dtype) {
      const TensorView tensor = user.produce(dtype, Numbers(600, 3 * rank));
      world.allreduce({tensor}, {.op = op, .prescale = -1, .cuda = user.stream()});
      return user.consume(tensor);
    };
    for (const DType dtype : {DType::kInt16, DType::kBfloat16, kFloat}) {
      if (rank == 0) break;
      EXPECT_EQ(reduced(ReduceOp::kAverage, dtype), Numbers(600, -3));
      EXPECT_EQ(reduced(ReduceOp::kMax, dtype), Numbers(600, -3));
      EXPECT_EQ(reduced(ReduceOp::kProduct, dtype), Numbers(600, 18));
    }
    world.join();
    EXPECT_GE(ipc_launches() - before, 9);
  });
}

TEST_F(Ipc, NeitherWaitsForTheGpuNorAllocates) {
  run(2, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    gpu_double_freeze(user.stream().handle, true);
    // More tensors than one launch takes.
    std::vector<TensorView> tensors(60);
    for (TensorView& tensor : tensors) tensor = user.produce(kFloat, Numbers(9, rank + 1));
    const ReduceOptions options{
        .op = ReduceOp::kSum, .compression = Compression::kFloat16, .cuda = user.stream()};
    world.allreduce(tensors, options);
    const std::array before{gpu_double_allocations(), gpu_double_host_waits()};
    for (int step = 0; step < 3; ++step) world.allreduce(tensors, options);
    EXPECT_EQ((std::array{gpu_double_allocations(), gpu_double_host_waits()}), before);
    world.barrier();
    gpu_double_freeze(user.stream().handle, false);
    for (const TensorView& tensor : tensors) EXPECT_EQ(user.consume(tensor), Numbers(9, 24));
  });
}

TEST_F(Ipc, IsAChoiceBetweenDifferentGpus) {
  for (const GpuTransport transport :
       {GpuTransport::kAuto, GpuTransport::kIpc, GpuTransport::kHost}) {
    const std::array before{nccl_launches(), ipc_launches()};
    run_job(2,
            [](Runtime& runtime, int rank) {
              GpuUser user(rank);
              EXPECT_EQ(sum_on_gpus(runtime.world(), user, rank + 1), 3);
            },
            {.configure = [=](Config& config) { config.gpu_transport = transport; }});
    EXPECT_EQ(nccl_launches() - before[0], transport == GpuTransport::kAuto ? 2 : 0);
    EXPECT_EQ(ipc_launches() - before[1], transport == GpuTransport::kIpc ? 2 : 0);
  }
}

TEST_F(Ipc, ServesTheSetThatSharesAGpuWhileNcclServesAnother) {
  const std::array before{nccl_launches(), ipc_launches()};
  run_job(3, [](Runtime& runtime, int rank) {
    GpuUser user(rank / 2);
    const Group apart = runtime.add_process_set({1, 2});
    if (apart.included()) {
      EXPECT_EQ(sum_on_gpus(apart, user, rank), 3);
    }
    EXPECT_EQ(sum_on_gpus(runtime.world(), user, rank + 1), 6);
  });
  EXPECT_EQ(nccl_launches() - before[0], 2);
  EXPECT_EQ(ipc_launches() - before[1], 3);
}

TEST_F(Ipc, ThatDoesNotWorkIsReplacedByTheHost) {
  for (const auto& [mode, reason] :
       {std::pair(GpuDoubleIpc::kUnsupported, "cuIpcGetMemHandle failed"),
        std::pair(GpuDoubleIpc::kBetweenProcesses, "cuIpcOpenMemHandle_v2 failed"),
        std::pair(GpuDoubleIpc::kLosesStores, "the self-test got")}) {
    gpu_double_set_ipc(mode);
    const std::uint64_t before = ipc_launches();
    testing::internal::CaptureStderr();
    run(3, [](Runtime& runtime, int rank, GpuUser& user) {
      EXPECT_EQ(sum_on_gpus(runtime.world(), user, rank), 3);
      synchronize_gpu(0);
    });
    EXPECT_THAT(testing::internal::GetCapturedStderr(),
                testing::AllOf(HasSubstr("slower than CUDA IPC: on rank "), HasSubstr(reason)));
    EXPECT_EQ(ipc_launches(), before);
  }
}

TEST_F(Ipc, DoesNotPileUpMemoryAsSetsComeAndGo) {
  run(3, [](Runtime& runtime, int, GpuUser& user) {
    for (int round = 0; round < 10; ++round) {
      const Group pair = runtime.add_process_set({0, 1});
      if (pair.included()) {
        EXPECT_EQ(sum_on_gpus(pair, user, 1), 2);
      }
      runtime.remove_process_set(pair);
    }
  });
  // Of the 40, those of the last two rounds may be waiting for the next.
  EXPECT_LE(gpu_double_shared_allocations(), 8);
}

/// The parameter is the number of elements. The larger takes more commands than a stream holds.
// NOLINTNEXTLINE(misc-multiple-inheritance): how GoogleTest gives a fixture parameters.
class IpcLoss : public Ipc, public testing::WithParamInterface<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(, IpcLoss, testing::Values(1, 20000), testing::PrintToStringParamName());

TEST_P(IpcLoss, EndsTheWaitOfEveryStreamAndNamesTheRank) {
  std::latch survivors_are_waiting(2);
  std::latch survivors_have_failed(2);
  testing::internal::CaptureStderr();
  run(
      3,
      [&](Runtime& runtime, int rank, GpuUser& user) {
        const Group& world = runtime.world();
        sum_on_gpus(world, user, 1);
        // Rank 1's part never runs, so that the others' streams would wait for ever.
        if (rank == 1) gpu_double_freeze(user.stream().handle, true);
        const TensorView tensor = user.produce(kFloat, Numbers(GetParam(), 1));
        const std::uint64_t before = ipc_launches();
        world.barrier();
        Pending doomed = world.allreduce_async({tensor}, {.name = "doomed", .cuda = user.stream()});
        while (ipc_launches() < before + 3) std::this_thread::yield();
        if (rank == 1) {
          survivors_are_waiting.wait();
          runtime.fail("it has had enough");
          survivors_have_failed.wait();
          gpu_double_freeze(user.stream().handle, false);
        } else {
          // A later one would be refused at once, before the GPU's work has been given up.
          Pending next = world.barrier_async();
          survivors_are_waiting.count_down();
          EXPECT_THAT(error_of<PeerLostError>([&] { next.wait(); }),
                      HasSubstr("it has had enough"));
        }
        EXPECT_THAT(error_of<Error>([&] { return doomed.wait(); }),
                    testing::Not("nothing was thrown"));
        static_cast<void>(user.consume(tensor));
        if (rank != 1) survivors_have_failed.count_down();
      },
      with_staging(256));
  testing::internal::GetCapturedStderr();
}

TEST_F(Ipc, EndsAWaitThatKeepsTheEngineOutOfTheDriver) {
  std::latch launched(2);
  std::latch survivor_has_failed(1);
  testing::internal::CaptureStderr();
  run_job(2,
          [&](Runtime& runtime, int rank) {
            GpuUser user(rank);
            const Group& world = runtime.world();
            sum_on_gpus(world, user, 1);
            if (rank == 1) gpu_double_freeze(user.stream().handle, true);
            world.allreduce({user.produce(kFloat, {1})}, {.cuda = user.stream()});
            launched.arrive_and_wait();
            if (rank == 1) {
              runtime.fail("it has had enough");
              survivor_has_failed.wait();
              gpu_double_freeze(user.stream().handle, false);
            } else {
              gpu_double_block_driver(user.stream().handle);
              EXPECT_THAT(error_of<PeerLostError>([&] { world.barrier(); }),
                          HasSubstr("it has had enough"));
              survivor_has_failed.count_down();
            }
          },
          {.configure = [](Config& config) { config.gpu_transport = GpuTransport::kIpc; }});
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("its outputs are not valid"));
}

TEST_F(Ipc, RunsATransferOfMoreCommandsThanAStreamHolds) {
  run(
      2,
      [](Runtime& runtime, int rank, GpuUser& user) {
        const TensorView tensor = user.produce(kFloat, Numbers(12000, rank + 1));
        gpu_double_pause(user.stream().handle, 100);
        runtime.world().allreduce({tensor}, {.cuda = user.stream()});
        EXPECT_EQ(user.consume(tensor), Numbers(12000, 1.5));
      },
      with_staging(256));
}

TEST(IpcPlan, MeetsOnceForWhatIsSmallOrBetweenTwoAndTwiceAChunkOtherwise) {
  constexpr std::size_t kInbox = std::size_t{8} << 20;
  const auto meetings = [](std::size_t members, std::size_t bytes) {
    ipc::Plan plan(members, 0, kInbox);
    plan.append(std::array{device::Transfer{.piece = {.count = bytes}}});
    return std::ranges::count_if(plan.steps(),
                                 [](const ipc::Step& step) { return step.peers != 0; });
  };
  EXPECT_THAT((std::array{meetings(1, kInbox), meetings(2, kInbox), meetings(4, 1024),
                          meetings(4, kInbox), meetings(4, 4 * kInbox + 1)}),
              ElementsAre(0, 1, 1, 2, 4));
}

}  // namespace
}  // namespace roundel::test

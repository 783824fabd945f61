#include <array>
#include <cmath>
#include <future>
#include <limits>
#include <random>

#include "transport/device/user.h"

namespace roundel::test {
namespace {

using testing::ElementsAre;
constexpr DType kFloat = DType::kFloat32;

/// Small enough that every type holds every intermediate result, so that rounding plays no part.
Numbers small_values(DType dtype, std::size_t count, int seed) {
  std::mt19937 random(seed);
  Numbers values(count);
  for (Number& value : values) value = random() % (dtype == DType::kBool ? 2 : 4);
  return values;
}

/// Reduces one tensor of each type as one group. Returns how many groups NCCL has launched for it.
int check_allreduce(const Group& group, GpuUser& user, const std::vector<DType>& dtypes,
                    ReduceOptions options) {
  constexpr std::size_t kCount = 259;
  const Request request{.op = options.op,
                        .prescale = options.prescale,
                        .postscale = options.postscale,
                        .compression = options.compression};
  SCOPED_TRACE(to_string(options.op));
  std::vector<TensorView> tensors;
  tensors.reserve(dtypes.size());
  for (const DType dtype : dtypes) {
    tensors.push_back(user.produce(dtype, small_values(dtype, kCount, group.rank())));
  }
  options.cuda = user.stream();
  const int before = user.groups();
  group.allreduce(tensors, options);
  for (const TensorView& tensor : tensors) {
    std::vector<Numbers> inputs(group.size());
    for (int member = 0; member < group.size(); ++member) {
      inputs[member] = small_values(tensor.dtype, kCount, member);
    }
    EXPECT_EQ(user.consume(tensor), reduce_serially(request, tensor.dtype, inputs))
        << to_string(tensor.dtype);
  }
  return user.groups() - before;
}

TEST(Nccl, ReducesEveryTypeThatItHasAsOneGroup) {
  run_gpu_job(3, [](Runtime& runtime, int, GpuUser& user) {
    const std::vector dtypes{DType::kBool,    DType::kUint8,    DType::kInt8,   DType::kUint32,
                             DType::kInt32,   DType::kUint64,   DType::kInt64,  DType::kFloat16,
                             DType::kFloat32, DType::kBfloat16, DType::kFloat64};
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      EXPECT_EQ(check_allreduce(runtime.world(), user, dtypes, {.op = op}), 1);
    }
  });
}

TEST(Nccl, CarriesSendsRoundARingInTheOrderOfTheirStreams) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, std::vector{0, 1, 1}}) {
    const auto body = [](Runtime& runtime, int rank) {
      const Group& world = runtime.world();
      GpuUser user(rank);
      const int before = (rank + 2) % 3;
      std::vector<Pending> started;
      std::vector<TensorView> rooms;
      for (const int tag : {0, 1}) {
        const TensorView sent = user.produce(kFloat, small_values(kFloat, 300, 2 * rank + tag));
        started.push_back(world.send_async(sent, (rank + 1) % 3, {tag, user.stream()}));
        rooms.push_back(user.produce(kFloat, Numbers(300, 9), {100, 3}));
      }
      for (const int tag : {1, 0}) {
        EXPECT_EQ(world.receive(rooms[tag], kAnyRank, {tag, user.stream()}), before);
        EXPECT_EQ(user.consume(rooms[tag]), small_values(kFloat, 300, 2 * before + tag));
      }
      for (Pending& each : started) each.wait();
      EXPECT_EQ(user.groups(), 4);

      std::vector<float> on_host(300);
      const auto mix = [&] {
        if (rank == 0) return world.send(rooms[0], 1, {.cuda = user.stream()});
        world.receive(view(on_host), 0);
      };
      if (rank == 2) return;
      EXPECT_THAT(error_of<MismatchError>(mix), testing::HasSubstr("float32 on a device, but"));
    };
    run_job(3, body, {.hosts = hosts});
  }
}

TEST(Gpus, HaveBitwiseOpsThoughNcclHasNone) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group group = runtime.make_group({0, 1});
    const TensorView tensor = user.produce(DType::kInt32, {static_cast<Number>(6 - 3 * rank)});
    group.allreduce({tensor}, {.op = ReduceOp::kBitwiseXor, .cuda = user.stream()});
    EXPECT_THAT(user.consume(tensor), ElementsAre(5));
    EXPECT_EQ(sum_on_gpus(group, user, 2), 4);
    group.leave("it is done");
  });
}

TEST(Nccl, KeepsTheSignsOfIntegers) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    for (const DType dtype : {DType::kUint8, DType::kInt8, DType::kUint32, DType::kInt32,
                              DType::kUint64, DType::kInt64}) {
      const Number all_ones = represent(dtype, -1);
      const TensorView tensor = user.produce(dtype, {rank == 0 ? all_ones : 1});
      runtime.world().allreduce({tensor}, {.op = ReduceOp::kMax, .cuda = user.stream()});
      EXPECT_THAT(user.consume(tensor), ElementsAre(std::max<Number>(all_ones, 1)));
    }
  });
}

TEST(Nccl, ScalesAndCompressesFloats) {
  run_gpu_job(2, [](Runtime& runtime, int, GpuUser& user) {
    const std::vector dtypes{DType::kFloat16, DType::kBfloat16, DType::kFloat32, DType::kFloat64};
    for (const auto wire : {Compression::kNone, Compression::kFloat16, Compression::kBfloat16}) {
      for (const ReduceOptions& options : std::vector<ReduceOptions>{
               {.compression = wire},
               {.prescale = 0.5, .postscale = 4, .compression = wire},
               {.op = ReduceOp::kMin, .prescale = -2, .compression = wire},
               {.op = ReduceOp::kProduct, .postscale = 0.25, .compression = wire}}) {
        EXPECT_EQ(check_allreduce(runtime.world(), user, dtypes, options), 1);
      }
    }
  });
}

TEST(Nccl, CompressionRoundsAsOnTheHost) {
  run_gpu_job(1, [](Runtime& runtime, int, GpuUser& user) {
    std::mt19937 random(1);
    Numbers values = random_values(kFloat, 300, random);
    // Ties of both 16-bit types, overflow, a subnormal float16, and last a NaN.
    values.insert(values.end(),
                  {257, 259, 2049, 2051, 65520, std::numeric_limits<float>::max(), 0x1.8p-24L,
                   -std::numeric_limits<Number>::infinity(), std::nanl("")});
    for (const auto wire : {Compression::kFloat16, Compression::kBfloat16}) {
      const TensorView tensor = user.produce(kFloat, values);
      runtime.world().allreduce({tensor}, {.compression = wire, .cuda = user.stream()});
      const Numbers results = user.consume(tensor);
      const DType narrow = wire_type({.compression = wire}, kFloat);
      for (std::size_t index = 0; index + 1 < values.size(); ++index) {
        EXPECT_EQ(results[index], represent(narrow, values[index])) << values[index];
      }
      EXPECT_TRUE(std::isnan(results.back()));
    }
  });
}

TEST(Nccl, IsNotNeededByOneRank) {
  run_gpu_job(1, [](Runtime& runtime, int, GpuUser& user) {
    const Group& world = runtime.world();
    const CudaStream cuda = user.stream();
    const Numbers values{1, 2, 3, 4, 5};
    const TensorView input = user.produce(kFloat, values);
    const auto output_of = [&](const Result& result) {
      return user.consume(result.cuda_outputs.at(0));
    };
    for (const Collective collective : {Collective::kAllreduce, Collective::kBroadcast}) {
      EXPECT_EQ(
          output_of(world.run({.collective = collective,
                               .operands = {{input.data, nullptr, kFloat, {5}, {}, Memory::kCuda}},
                               .cuda = cuda})),
          values);
    }
    EXPECT_EQ(output_of(world.allgather({input}, {.cuda = cuda})), values);
    EXPECT_EQ(output_of(world.alltoall({input}, {}, {.cuda = cuda})), values);
    EXPECT_THAT(output_of(world.reducescatter({input}, {},
                                              {.prescale = 4, .postscale = 0.5, .cuda = cuda})),
                ElementsAre(2, 4, 6, 8, 10));
    EXPECT_EQ(gpu_double_communicators(cuda.device), 0);

    gpu_double_freeze(cuda.handle, true);
    world.allreduce({input}, {.postscale = 3, .cuda = cuda});
    gpu_double_freeze(cuda.handle, false);
    EXPECT_THAT(user.consume(input), ElementsAre(3, 6, 9, 12, 15));
  });
}

TEST(Nccl, LeavesToTheHostWhatItCannotDo) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    check_allreduce(world, user, {DType::kInt16, kFloat}, {.op = ReduceOp::kSum});
    check_allreduce(world, user, {DType::kInt32}, {.op = ReduceOp::kAverage});
    check_allreduce(world, user, {DType::kInt64}, {.op = ReduceOp::kSum, .prescale = 1.5});
    // Adasum adds vectors that are orthogonal.
    const TensorView tensor = user.produce(kFloat, rank == 0 ? Numbers{2, 0} : Numbers{0, 3});
    world.allreduce({tensor}, {.op = ReduceOp::kAdasum, .cuda = user.stream()});
    EXPECT_THAT(user.consume(tensor), ElementsAre(2, 3));
    EXPECT_EQ(user.groups(), 0);
  });
}

/// On three ranks.
void check_data_movement(const Group& world, GpuUser& user) {
  const int rank = world.rank();
  const Number base = 10 * rank;
  const CudaStream cuda = user.stream();

  const TensorView shared = user.produce(DType::kInt16, {base, base + 1});
  world.broadcast({shared}, {.root = 2, .cuda = cuda});
  EXPECT_THAT(user.consume(shared), ElementsAre(20, 21));

  const Result gathered =
      world.allgather({user.produce(kFloat, Numbers(2UL * rank, base), {rank, 2}),
                       user.produce(DType::kInt8, {base}), user.produce(kFloat, {})},
                      {.cuda = cuda});
  EXPECT_THAT(user.consume(gathered.cuda_outputs.at(0)), ElementsAre(10, 10, 20, 20, 20, 20));
  EXPECT_THAT(gathered.cuda_outputs[0].shape, ElementsAre(3, 2));
  EXPECT_THAT(user.consume(gathered.cuda_outputs[1]), ElementsAre(0, 10, 20));
  EXPECT_THAT(gathered.cuda_outputs[2].shape, ElementsAre(0));

  const std::array<Splits, 3> sent{{{1, 2, 0}, {0, 0, 3}, {1, 1, 0}}};
  const std::array<Splits, 3> received{{{1, 0, 1}, {2, 0, 1}, {0, 3, 0}}};
  const std::array<Numbers, 3> arrived{{{0, 20}, {1, 2, 21}, {10, 11, 12}}};
  const Result exchanged = world.alltoall(
      {user.produce(DType::kFloat64, {base, base + 1, base + 2})}, {sent.at(rank)}, {.cuda = cuda});
  EXPECT_EQ(user.consume(exchanged.cuda_outputs.at(0)), arrived.at(rank));
  EXPECT_EQ(exchanged.received_splits.at(0), received.at(rank));

  for (const auto wire : {Compression::kNone, Compression::kFloat16}) {
    const Result scattered = world.reducescatter(
        {user.produce(kFloat, {base, 1, 2}),
         user.produce(kFloat, {base, 1, 2, 3, 4, 5, 6, 7}, {4, 2})},
        {},
        {.op = ReduceOp::kSum, .prescale = 2, .postscale = 0.5, .compression = wire, .cuda = cuda});
    const std::array<Numbers, 3> even{{{30}, {3}, {6}}};
    const std::array<Numbers, 3> uneven{{{30, 3, 6, 9}, {12, 15}, {18, 21}}};
    EXPECT_EQ(user.consume(scattered.cuda_outputs.at(0)), even.at(rank));
    EXPECT_EQ(user.consume(scattered.cuda_outputs[1]), uneven.at(rank));
  }
}

TEST(Nccl, MovesEvenAndUnevenRows) {
  run_gpu_job(3, [](Runtime& runtime, int, GpuUser& user) {
    check_data_movement(runtime.world(), user);
    EXPECT_EQ(user.groups(), 5);
  });
}

TEST(Nccl, SpansHosts) {
  run_job(3,
          [](Runtime& runtime, int rank) {
            GpuUser user(rank);
            check_data_movement(runtime.world(), user);
            check_allreduce(runtime.world(), user, {DType::kInt16}, {.op = ReduceOp::kSum});
            EXPECT_EQ(user.groups(), 5);
          },
          {.hosts = {0, 0, 1}});
}

TEST(Nccl, IsNotUsedByRanksThatShareAGpu) {
  testing::internal::CaptureStderr();
  run_job(3,
          [](Runtime& runtime, int rank) {
            GpuUser user(std::min(rank, 1));
            check_data_movement(runtime.world(), user);
            EXPECT_EQ(user.groups(), 0);
          },
          {.hosts = {0, 1, 1}});
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::HasSubstr("slower than NCCL: ranks 1 and 2 use the same GPU"));
}

TEST(Nccl, NeverMakesTheHostWaitForTheGpu) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    gpu_double_freeze(user.stream().handle, true);
    const TensorView tensor = user.produce(kFloat, {rank + 1.0L});
    const ReduceOptions options{.name = "again", .op = ReduceOp::kSum, .cuda = user.stream()};
    for (int step = 0; step < 3; ++step) runtime.world().allreduce({tensor}, options);
    const Result gathered = runtime.world().allgather({tensor}, {.cuda = user.stream()});
    EXPECT_EQ(sum_over(runtime.world(), 1), 2);
    gpu_double_freeze(user.stream().handle, false);
    EXPECT_THAT(user.consume(gathered.cuda_outputs.at(0)), ElementsAre(12, 12));
  });
}

TEST(Nccl, OverlapsTheStreamUntilItIsWaitedFor) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    if (rank == 1) gpu_double_freeze(user.stream().handle, true);
    const TensorView tensor = user.produce(kFloat, {rank + 1.0L});
    Pending pending = world.allreduce_async({tensor}, {.cuda = user.stream()});
    world.barrier();
    EXPECT_TRUE(pending.done());
    if (rank == 0) {
      EXPECT_THAT(user.consume(user.produce(kFloat, {7})), ElementsAre(7));
    }
    world.barrier();
    gpu_double_freeze(user.stream().handle, false);
    // A handle that is dropped orders the stream too.
    pending = {};
    EXPECT_THAT(user.consume(tensor), ElementsAre(1.5));
  });
}

TEST(Nccl, AllocatesOutputsWithoutTheStreamThatHasMovedOn) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    if (rank == 1) world.barrier();
    Pending pending =
        world.allgather_async({user.produce(kFloat, {rank + 1.0L})}, {.cuda = user.stream()});
    if (rank == 0) {
      gpu_double_pause(user.stream().handle, 200);
      world.barrier();
    }
    EXPECT_THAT(user.consume(pending.wait().cuda_outputs.at(0)), ElementsAre(1, 2));
  });
}

TEST(Nccl, LaunchesInOneOrderHoweverTheRanksSubmit) {
  run_gpu_job(3, [](Runtime& runtime, int rank, GpuUser& user) {
    constexpr int kOperations = 6;
    std::array<TensorView, kOperations> tensors;
    std::array<Pending, kOperations> pending;
    for (int step = 0; step < kOperations; ++step) {
      const int index = (rank == 1 ? kOperations - 1 - step : step + rank) % kOperations;
      // One of them needs the host.
      tensors.at(index) =
          user.produce(index == 3 ? DType::kInt16 : kFloat, Numbers(index + 1, index));
      pending.at(index) = runtime.world().allreduce_async(
          {tensors.at(index)},
          {.name = std::to_string(index), .op = ReduceOp::kSum, .cuda = user.stream()});
    }
    for (int index = 0; index < kOperations; ++index) {
      pending.at(index).wait();
      EXPECT_EQ(user.consume(tensors.at(index)), Numbers(index + 1, 3 * index));
    }
  });
}

TEST(Nccl, CallsBackOnceTheGpuHasFinished) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    const TensorView tensor = user.produce(kFloat, {rank + 1.0L});
    const GpuUser other_stream(rank);
    std::promise<void> ended;
    runtime.world()
        .start({.operands = {{tensor.data, tensor.data, kFloat, {1}, {}, Memory::kCuda}},
                .on_done = [&](Result&, const std::exception_ptr&) { ended.set_value(); },
                .cuda = user.stream()})
        .detach();
    ended.get_future().wait();
    EXPECT_THAT(other_stream.consume(tensor), ElementsAre(1.5));
    runtime.shutdown();
  });
}

TEST(Nccl, ServesProcessSetsAndASecondGpu) {
  run_gpu_job(3, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group ends = runtime.add_process_set({0, 2});
    EXPECT_EQ(sum_on_gpus(runtime.world(), user, rank), 3);
    TensorView tensor = user.produce(kFloat, {rank + 5.0L});
    if (rank != 1) ends.broadcast({tensor}, {.root = 2, .cuda = user.stream()});
    runtime.remove_process_set(ends);
    EXPECT_THAT(user.consume(tensor), ElementsAre(rank == 1 ? 6 : 7));

    GpuUser second(rank + 3);
    EXPECT_EQ(sum_on_gpus(runtime.world(), second, 2), 6);
    EXPECT_EQ(second.groups(), 1);
  });
}

TEST(Nccl, GetsZerosFromARankThatHasJoined) {
  run_gpu_job(3, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    for (const bool connected : {false, true}) {
      if (connected) sum_on_gpus(world, user, 9);
      const int before = user.groups();
      if (rank != 0) {
        const TensorView tensor = user.produce(kFloat, {3.0L * rank, 6});
        world.allreduce({tensor}, {.compression = Compression::kFloat16, .cuda = user.stream()});
        EXPECT_THAT(user.consume(tensor), ElementsAre(3, 4));
        const Result gathered =
            world.run({.collective = Collective::kAllgather,
                       .operands = {{tensor.data, nullptr, kFloat, {2}, {}, Memory::kCuda}},
                       .skip_joined = true,
                       .cuda = user.stream()});
        EXPECT_THAT(user.consume(gathered.cuda_outputs.at(0)), ElementsAre(3, 4, 3, 4));
      }
      world.join();
      EXPECT_EQ(user.groups() - before, connected ? 2 : 0);
    }
  });
}

TEST(Nccl, GetsTheIdentityFromARankThatHasJoined) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    const Group& world = runtime.world();
    sum_on_gpus(world, user, 1);
    for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      if (rank == 0) break;
      const Numbers values{-3, 2, 5, -7, 1};
      const std::vector tensors{user.produce(DType::kInt8, values), user.produce(kFloat, values),
                                user.produce(DType::kBfloat16, values),
                                user.produce(DType::kInt64, values),
                                user.produce(DType::kFloat64, values)};
      world.allreduce(tensors,
                      {.op = op, .compression = Compression::kFloat16, .cuda = user.stream()});
      for (const TensorView& tensor : tensors) EXPECT_EQ(user.consume(tensor), values);
    }
    world.join();
    EXPECT_EQ(user.groups(), 4);
  });
}

TEST(Nccl, IsNotUsedIfAnyBufferIsOnTheHost) {
  run_gpu_job(2, [](Runtime& runtime, int rank, GpuUser& user) {
    const TensorView tensor = user.produce(kFloat, {1});
    const float staged = 2;
    const int on_host = 4 + rank;
    const Operand first = rank == 0 ? Operand{tensor.data, nullptr, kFloat, {1}, {}, Memory::kCuda}
                                    : Operand{&staged, nullptr, kFloat, {1}, {}, Memory::kStaged};
    const Result result =
        runtime.world().run({.collective = Collective::kAllgather,
                             .operands = {first, {&on_host, nullptr, DType::kInt32, {1}}},
                             .cuda = user.stream()});
    EXPECT_THAT(rank == 0 ? user.consume(result.cuda_outputs.at(0))
                          : decode(kFloat, result.outputs.at(0).data(), 2),
                ElementsAre(1, 2));
    EXPECT_THAT(decode(DType::kInt32, result.outputs.at(1).data(), 2), ElementsAre(4, 5));
    EXPECT_EQ(user.groups(), 0);
  });
}

}  // namespace
}  // namespace roundel::test

// `roundel-exchange`: what the doctor needs of the engine, which the launcher does not load.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <exception>
#include <string_view>
#include <vector>

#include <fmt/core.h>

#include "roundel/cuda.h"
#include "roundel/roundel.h"

namespace roundel {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kLargeCount = std::size_t{1} << 20U;
constexpr std::chrono::milliseconds kMeasuringTime{100};

void require_right_sums(const Group& group) {
  // Every partial sum is a small whole number, so any order of adding is exact.
  const auto value = [](std::size_t index, int rank) {
    return static_cast<float>((index + rank) % 251);
  };
  std::vector<float> values(kLargeCount);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = value(i, group.rank());
  group.allreduce({view(values)}, {.name = "check", .op = ReduceOp::kSum});
  std::vector<float> sums(251);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    for (int rank = 0; rank < group.size(); ++rank) sums[i] += value(i, rank);
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] == sums[i % sums.size()]) continue;
    throw Error(fmt::format("element {} of a sum is {}, where {} is right", i, values[i],
                            sums[i % sums.size()]));
  }
}

/// The median time of a sum of `count` floats. The first one tells all ranks when to stop.
double seconds_for(const Group& group, std::size_t count) {
  std::vector<float> values(count);
  std::vector<double> times;
  group.barrier();
  for (const auto end = Clock::now() + kMeasuringTime; values[0] == 0;) {
    const auto start = Clock::now();
    values[0] = start > end ? 1 : 0;
    group.allreduce({view(values)}, {.name = "measure", .op = ReduceOp::kSum});
    times.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void measure(const Group& group) {
  const double latency = seconds_for(group, 1);
  const double bandwidth = kLargeCount * sizeof(float) / seconds_for(group, kLargeCount);
  if (group.rank() == 0) fmt::print("roundel-speed {} {}\n", latency, bandwidth);
}

void measure_all() {
  Runtime runtime;
  const Group& world = runtime.world();
  require_right_sums(world);
  measure(world);
  for (int other = 1; other < world.size() && world.size() > 2; ++other) {
    const Group pair = runtime.add_process_set({0, other});
    if (pair.included()) measure(pair);
    runtime.remove_process_set(pair);
  }
}

/// Connects two ranks on GPU 0, self-test included, which needs no tensor.
void share_a_gpu() {
  Runtime runtime;
  static_cast<void>(
      runtime.world().allgather({{nullptr, DType::kFloat32, {0}}}, {.cuda = CudaStream()}));
  if (runtime.world().rank() == 0) {
    fmt::print("roundel-launches {} {}\n", ipc_launches(), nccl_launches());
  }
}

}  // namespace
}  // namespace roundel

int main(int argc, char** argv) {
  const std::string_view task = argc == 2 ? argv[1] : "";
  try {
    if (task == "measure") {
      roundel::measure_all();
    } else if (task == "start-mpi") {
      roundel::start_mpi();
    } else if (task == "share-gpu") {
      roundel::share_a_gpu();
    } else if (task == "gpu") {
      fmt::print("{:d} {}\n", roundel::cuda_available(), roundel::nccl_version());
    } else {
      throw roundel::UsageError("this program is for `roundel doctor` to start");
    }
    return 0;
  } catch (const std::exception& error) {
    std::fputs(fmt::format("roundel: {}\n", error.what()).c_str(), stderr);
    return 1;
  }
}

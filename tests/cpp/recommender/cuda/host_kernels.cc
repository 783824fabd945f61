// The recommender's kernels, from their own source, on Thrust's back end for the host and in the
// streams of the GPU double.

#define THRUST_DEVICE_SYSTEM THRUST_DEVICE_SYSTEM_CPP

#include <thrust/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/sort.h>

#include <bit>
#include <cstdio>
#include <numeric>
#include <vector>

#include "recommender/cuda/double.h"
#include "recommender/cuda/kernels/dense.h"
#include "recommender/cuda/kernels/tables.h"

namespace roundel::recommender::kernels {

template <typename T>
T& at(T* address) {
  return *gpu_double::reach(address, alignof(T));
}

namespace {

std::size_t scratch_for(std::size_t count) { return 8 * count + 100; }

struct HostQueue {
  /// Out of order, so that a thread which relies on another's work gives a wrong result.
  template <typename Body>
  static void for_each(std::uint32_t count, const Body& body) {
    std::uint64_t step = std::uint64_t{count} * 5 / 8 + 1;
    while (std::gcd(step, count) != 1) ++step;
    thrust::for_each_n(
        thrust::host, thrust::counting_iterator<std::uint64_t>(1), count,
        [&](std::uint64_t turn) { body(static_cast<std::uint32_t>(turn * step % count)); });
  }

  static void sort(const Sort& sort) {
    if (sort.scratch_bytes < scratch_for(sort.count)) gpu_double::refuse("a sort lacks room");
    std::uint32_t* keys = &at(sort.sorted_keys);
    std::uint32_t* samples = &at(sort.sorted_samples);
    std::copy_n(&at(sort.keys), sort.count, keys);
    std::copy_n(&at(sort.samples), sort.count, samples);
    if (gpu_double::has_fault("sort")) return;
    const int ignored = 32 - sort.bits;
    thrust::stable_sort_by_key(
        thrust::host, keys, keys + sort.count, samples,
        [ignored](std::uint32_t a, std::uint32_t b) { return a << ignored < b << ignored; });
  }
};

const char* launch(void* stream, const Launch& launch) {
  gpu_double_launch(
      stream, [launch] { std::visit([](const auto& each) { run(HostQueue(), each); }, launch); });
  return nullptr;
}

const char* measure_sort(std::size_t count, std::size_t* scratch_bytes) {
  *scratch_bytes = scratch_for(count);
  return gpu_double::has_fault("driver") ? "the driver is too old" : nullptr;
}

[[gnu::destructor]] void report() {
  if (gpu_double_variable("GPU_DOUBLE_REPORT").empty()) return;
  std::fprintf(stderr, "allocations=%d waits=%d downloaded=%zu\n", gpu_double_allocations(),
               gpu_double_host_waits(), gpu_double_downloaded_bytes());
}

}  // namespace

// NOLINTNEXTLINE(misc-use-internal-linkage): the trainer looks it up.
GPU_DOUBLE_API const Module roundel_recommender_kernels{
    .cuda_version = 13, .launch = launch, .measure_sort = measure_sort};

}  // namespace roundel::recommender::kernels

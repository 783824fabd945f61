// The kernels, built for GPUs. This is all of the trainer that needs nvcc.

#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/system/cuda/error.h>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/system_error.h>

#include <cub/device/device_radix_sort.cuh>
#include <exception>
#include <string>
#include <variant>

#include "recommender/cuda/kernels/dense.h"
#include "recommender/cuda/kernels/tables.h"

namespace roundel::recommender::kernels {
namespace {

void check(cudaError_t result) {
  if (result != cudaSuccess) throw thrust::system_error(result, thrust::cuda_category());
}

/// With no scratch, it only returns how much it needs. Thrust's own sort would allocate that.
std::size_t sort_pairs(Sort sort, cudaStream_t stream) {
  check(cub::DeviceRadixSort::SortPairs(sort.scratch, sort.scratch_bytes, sort.keys,
                                        sort.sorted_keys, sort.samples, sort.sorted_samples,
                                        static_cast<int>(sort.count), 0, sort.bits, stream));
  return sort.scratch_bytes;
}

struct StreamQueue {
  template <typename Body>
  void for_each(std::uint32_t count, const Body& body) const {
    thrust::for_each_n(thrust::cuda::par_nosync.on(stream),
                       thrust::counting_iterator<std::uint32_t>(0), count, body);
  }
  void sort(const Sort& sort) const { sort_pairs(sort, stream); }

  cudaStream_t stream;
};

template <typename Body>
const char* failure_of(const Body& body) {
  thread_local std::string failure;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    return failure.c_str();
  }
}

const char* launch(void* stream, const Launch& launch) {
  const StreamQueue queue{static_cast<cudaStream_t>(stream)};
  return failure_of([&] { std::visit([&](const auto& each) { run(queue, each); }, launch); });
}

const char* measure_sort(std::size_t count, std::size_t* scratch_bytes) {
  Sort sort{};
  sort.count = count;
  sort.bits = 32;
  return failure_of([&] { *scratch_bytes = sort_pairs(sort, nullptr); });
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const Module roundel_recommender_kernels{
    kVersion, CUDART_VERSION / 1000, launch, measure_sort};

}  // namespace roundel::recommender::kernels

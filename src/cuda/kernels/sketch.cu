// The sketches by which replicas are compared. They add in the order of src/kernels/sketch.cc, and
// so get its bits. `make kernels` compiles this to sketch.ptx.

#include <cstdint>

#include "cuda/kernels/values.h"

namespace roundel::cuda::kernels {
namespace {

constexpr std::uint32_t kColumns = kThreadsPerBlock;
constexpr std::uint32_t kValues = Sketch::kProjections + 1;

/// The sum of a row's values, each times its coefficient unless those are null.
__device__ float sum_over_columns(const float* row, const float* coefficients) {
  constexpr std::uint32_t kLanes = 16;
  float total = 0;
  for (std::uint32_t lane = 0; lane < kLanes; ++lane) {
    float sum = 0;
    for (std::uint32_t column = lane; column < kColumns; column += kLanes) {
      const float factor = coefficients == nullptr ? 1 : at<float>(coefficients + column);
      sum += factor * at<float>(row + column);
    }
    total += sum;
  }
  return total;
}

}  // namespace

// NOLINTBEGIN(performance-unnecessary-value-param): a kernel's parameters are values.
extern "C" {

/// A block of threads for each block of weights, and a thread for each column.
__global__ void roundel_sketch_columns(const Sketch what) {
  const std::uint64_t begin = blockIdx.x * what.block;
  const std::uint64_t end = what.count - begin < what.block ? what.count : begin + what.block;
  const float* of_row = what.coefficients + std::uint64_t{Sketch::kProjections} * kColumns;
  float sum = 0;
  float squares = 0;
  bool has_gradient = what.gradient == nullptr;
  for (std::uint64_t index = begin + threadIdx.x; index < end; index += kColumns) {
    const auto value =
        static_cast<float>(decode_float(load_element(what.weights, index, what.type), what.type));
    sum += at<float>(of_row++) * value;
    squares += value * value;
    has_gradient =
        has_gradient || decode_float(load_element(what.gradient, index, what.gradient_type),
                                     what.gradient_type) != 0;
  }
  float* own = what.columns + std::uint64_t{blockIdx.x} * 2 * kColumns + threadIdx.x;
  at<float>(own) = sum;
  at<float>(own + kColumns) = squares;
  if (has_gradient) at<std::uint32_t>(what.has_gradient) = 1;
}

/// A thread for each value of each sketch.
__global__ void roundel_sketch_blocks(const Sketch what) {
  const std::uint64_t index = std::uint64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x;
  const std::uint64_t block = index / kValues;
  const std::uint64_t projection = index % kValues;
  if (block * what.block >= what.count) return;
  const float* sums = what.columns + block * 2 * kColumns;
  auto& value = at<float>(what.sketches + index);
  if (projection < Sketch::kProjections) {
    value = sum_over_columns(sums, what.coefficients + projection * kColumns);
  } else {
    const float norm = sqrtf(sum_over_columns(sums + kColumns, nullptr));
    value = at<std::uint32_t>(what.has_gradient) != 0 ? norm : -norm;
  }
}
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace roundel::cuda::kernels

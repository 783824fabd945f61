#include <algorithm>
#include <memory>
#include <random>

#include <fmt/core.h>

#include "core/arithmetic.h"
#include "cuda/sketcher.h"
#include "kernels/sketch.h"
#include "roundel/errors.h"
#include "roundel/replicas.h"

namespace roundel {
namespace {

// The smaller a block, the less one row of an embedding table is lost in it. Their number bounds
// what a rank sends to the others.
constexpr std::size_t kSmallestBlock = 4 * kSketchColumns;
constexpr std::size_t kMostFullBlocks = 8192;

void require_sketchable(const ConstTensorView& weights, std::size_t block) {
  if (is_floating(weights.dtype) && block > 0) return;
  throw UsageError(
      fmt::format("cannot sketch {} in blocks of {}", to_string(weights.dtype), block));
}

}  // namespace

std::size_t sketch_block(std::size_t total) {
  return std::max(kSmallestBlock, round_up(divide_up(total, kMostFullBlocks), kSketchColumns));
}

// Of either sign and from 0.5 to 1.5 in size, so that no element is overlooked and no two cancel.
std::vector<float> sketch_coefficients(std::size_t block) {
  std::vector<float> coefficients(kSketchProjections * kSketchColumns +
                                  divide_up(block, kSketchColumns));
  std::minstd_rand random;  // Unseeded, since all ranks need the same.
  for (float& coefficient : coefficients) {
    const auto bits = random();
    const float size = 0.5F + static_cast<float>(bits & 0xFFFFU) * 0x1p-16F;
    coefficient = (bits & 0x10000U) == 0 ? size : -size;
  }
  return coefficients;
}

void append_sketches(const ConstTensorView& weights, std::size_t block,
                     std::vector<float>& sketches) {
  require_sketchable(weights, block);
  thread_local std::vector<float> coefficients;
  if (coefficients.size() * kSketchColumns <
      kSketchProjections * kSketchColumns * kSketchColumns + block) {
    coefficients = sketch_coefficients(block);
  }
  const auto* const data = static_cast<const std::byte*>(weights.data);
  const std::size_t count = element_count(weights.shape);
  for (std::size_t begin = 0; begin < count; begin += block) {
    sketches.resize(sketches.size() + kSketchValues);
    kernels::sketch(weights.dtype, data + begin * size_of(weights.dtype),
                    std::min(block, count - begin), coefficients,
                    std::span(sketches).last<kSketchValues>());
  }
}

std::function<std::optional<std::vector<float>>()> sketch_on_gpu(
    CudaStream stream, std::span<const ConstTensorView> weights,
    std::span<const ConstTensorView> gradients, std::size_t block) {
  for (const ConstTensorView& each : weights) require_sketchable(each, block);
  const auto sketcher = std::make_shared<cuda::Sketcher>(stream, weights, gradients, block,
                                                         sketch_coefficients(block));
  return [sketcher] { return sketcher->take(); };
}

}  // namespace roundel

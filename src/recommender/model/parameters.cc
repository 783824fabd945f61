#include "recommender/model/parameters.h"

#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "embedding/random.h"

namespace roundel::recommender {
namespace {

using embedding::random_bits;

/// The deviation of a standard normal distribution that is cut off at 2.
constexpr double kTruncatedDeviation = 0.87962566103423978;
constexpr double kCrossDeviation = 0.05;

std::size_t floats_of(const LayerShape& layer) {
  return (layer.inputs + 1) * stride_for(layer.outputs);
}

/// Normal values, redrawn beyond `limit` deviations. The standard library's differ between
/// versions.
void draw(const Matrix& matrix, std::uint64_t key, double deviation, double limit) {
  std::uint64_t drawn = 0;
  const auto standard_normal = [&] {
    const std::uint64_t bits = random_bits(key, drawn++);
    const double radius = std::sqrt(-2 * std::log((static_cast<double>(bits >> 32) + 1) * 0x1p-32));
    return radius * std::cos(static_cast<double>(bits & 0xFFFFFFFF) * 0x1p-31 * std::numbers::pi);
  };
  for (std::size_t row = 0; row < matrix.rows; ++row) {
    for (std::size_t column = 0; column < matrix.columns; ++column) {
      double value = standard_normal();
      while (std::abs(value) > limit) value = standard_normal();
      matrix.row(row)[column] = static_cast<float>(value * deviation);
    }
  }
}

}  // namespace

Parameters::Parameters(std::vector<LayerShape> layers, std::size_t planes)
    : layers_(std::move(layers)),
      size_(floats_needed(layers_)),
      values_(size_ * planes),
      gradients_(size_) {
  std::size_t start = 0;
  for (const LayerShape& layer : layers_) {
    starts_.push_back(start);
    start += floats_of(layer);
  }
}

std::size_t Parameters::floats_needed(std::span<const LayerShape> layers) {
  std::size_t floats = 0;
  for (const LayerShape& layer : layers) floats += floats_of(layer);
  return floats;
}

Matrix Parameters::kernel_in(float* plane, std::size_t layer) const {
  const LayerShape& shape = layers_[layer];
  return {.data = plane + starts_[layer],
          .rows = shape.inputs,
          .columns = shape.outputs,
          .stride = stride_for(shape.outputs)};
}

void Parameters::randomize(std::uint64_t key, embedding::ThreadPool& pool) const {
  pool.run(layers_.size(), [&](std::size_t layer, std::size_t /*thread*/) {
    using Kind = LayerShape::Kind;
    const LayerShape& shape = layers_[layer];
    const Matrix weights = kernel(layer);
    if (shape.kind == Kind::kCrossDown || shape.kind == Kind::kCrossUp) {
      return draw(weights, random_bits(key, 2 * layer), kCrossDeviation, 2);
    }
    const auto outputs = static_cast<double>(shape.outputs);
    const double glorot = std::sqrt(2 / (static_cast<double>(shape.inputs) + outputs));
    draw(weights, random_bits(key, 2 * layer), glorot / kTruncatedDeviation, 2);
    draw(bias_of(weights), random_bits(key, 2 * layer + 1), std::sqrt(1 / outputs),
         std::numeric_limits<double>::infinity());
  });
}

void Parameters::update(std::size_t layer, std::size_t first_row, std::size_t rows,
                        const embedding::Update& update) const {
  const Matrix weights = kernel(layer);
  if (first_row + rows == weights.rows) ++rows;
  update_dense(weights.row(first_row), size_, kernel_gradient(layer).row(first_row),
               rows * weights.stride, update);
}

}  // namespace roundel::recommender

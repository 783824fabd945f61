// Where the dense layers' arrays lie. The arithmetic is in dense_layers.cc.

#include <algorithm>
#include <numeric>
#include <utility>

#include "recommender/cuda/dense_layers.h"

namespace roundel::recommender::gpu {
namespace {

using Kind = LayerShape::Kind;

constexpr std::size_t pad(std::size_t columns) { return round_up(columns, kernels::kLanes); }

}  // namespace

DenseLayers::DenseLayers(Memory& memory, Architecture architecture, const Model::Options& options,
                         std::size_t samples)
    : device_(memory.device()),
      architecture_(std::move(architecture)),
      element_(options.precision == Precision::kFloat32 ? Element::kFloat32 : Element::kBfloat16),
      planes_(options.dense_planes()),
      trains_(options.trains),
      first_cross_(architecture_.bottom.size()),
      first_top_(first_cross_ + 2 * architecture_.cross_layers) {
  std::size_t widest = 0;
  for (const LayerShape& shape : architecture_.layers()) {
    layers_.push_back({.shape = shape,
                       .padded_outputs = pad(shape.outputs),
                       .start = plane_floats_,
                       .stride = stride_for(shape.outputs)});
    plane_floats_ += Parameters::floats_needed({&shape, 1});
    widest = std::max(widest, pad(shape.outputs));
  }
  values_ = memory.array<float>(plane_floats_ * planes_);
  gradients_ = memory.array<float>(plane_floats_ + 1);
  if (element_ == Element::kBfloat16) rounded_ = memory.array<std::uint16_t>(plane_floats_);

  std::size_t start = architecture_.bottom.back();
  for (const embedding::TableShape table : architecture_.tables) {
    starts_.push_back(is_dot() ? pad(start) : start);
    start = starts_.back() + table.width;
  }
  lay_out_layers(memory, samples);
  logits_ = memory.array<float>(samples);
  losses_ = memory.array<float>(samples);
  const std::size_t chunks = divide_up(samples, kernels::kSamplesOfThread);
  chunk_sums_ = memory.array<float>(chunks * widest);
  spare_sums_ = memory.array<float>(divide_up(chunks, kRowsOfSum) * widest);
}

void DenseLayers::lay_out_layers(Memory& memory, std::size_t samples) {
  const auto take = [&](std::size_t columns) {
    return memory.matrix(samples, pad(columns), element_);
  };
  const auto take_gradient = [&](std::size_t columns) {
    return trains_ ? take(columns) : Matrix{};
  };
  const std::size_t width = architecture_.joined_width();
  top_gradient_ = take_gradient(layers_[first_top_].shape.inputs);
  if (is_dot()) {
    lay_out_dot(memory, samples);
  } else {
    joined_ = take(width);
    joined_gradient_ = top_gradient_;
    if (architecture_.cross_layers > 1) factor_gradient_ = take_gradient(width);
  }
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    Layer& layer = layers_[i];
    const LayerShape& shape = layer.shape;
    if (i == first_cross_ && !is_dot()) {
      layer.input = joined_;
    } else {
      const bool follows = i != 0 && i != first_top_ && shape.kind != Kind::kCrossDown;
      layer.input = follows ? layers_[i - 1].output : take(shape.inputs);
    }
    if (shape.kind == Kind::kLogit) {
      // In bfloat16, scores would be too coarse to rank by.
      layer.output = memory.matrix(samples, layer.padded_outputs, Element::kFloat32);
      layer.output_gradient = take(shape.outputs);
    } else {
      layer.output = i + 1 == first_cross_ ? joined_ : take(shape.outputs);
      layer.output_gradient =
          shape.kind == Kind::kCrossUp ? layer.output : take_gradient(shape.outputs);
    }
  }
}

void DenseLayers::lay_out_dot(Memory& memory, std::size_t samples) {
  const std::size_t width = architecture_.bottom.back();
  const std::size_t count = architecture_.tables.size() + 1;
  vector_stride_ = pad(width);
  padded_vectors_ = pad(count);
  const std::size_t first_product = padded_vectors_ * vector_stride_;
  joined_ = memory.matrix(samples, first_product + count * padded_vectors_, element_);
  if (trains_) joined_gradient_ = memory.matrix(samples, count * vector_stride_, element_);

  // The top MLP takes the bottom's output, and then the pairs (1,0), (2,0), (2,1), (3,0), ...
  std::vector<std::int32_t> of_top(layers_[first_top_].shape.inputs, -1);
  std::vector<std::int32_t> of_pairs(count * padded_vectors_, -1);
  std::iota(of_top.data(), of_top.data() + width, 0);
  std::size_t column = width;
  for (std::size_t i = 1; i < count; ++i) {
    for (std::size_t j = 0; j < i; ++j, ++column) {
      of_top[column] = static_cast<std::int32_t>(first_product + i * padded_vectors_ + j);
      of_pairs[i * padded_vectors_ + j] = static_cast<std::int32_t>(column);
      of_pairs[j * padded_vectors_ + i] = static_cast<std::int32_t>(column);
    }
  }
  top_sources_ = memory.copy_of(of_top);
  pair_sources_ = memory.copy_of(of_pairs);
}

Matrix DenseLayers::factors(std::size_t start, std::size_t stride) const {
  return Matrix{rounded_ != nullptr ? rounded_ : values_, stride, element_}.from_column(start);
}

Product::Operand DenseLayers::vectors_in(const Matrix& matrix) const {
  return {.matrix = matrix.with_stride(vector_stride_), .step = matrix.stride};
}

Product::Operand DenseLayers::pairs() const {
  return {
      .matrix = joined_.from_column(padded_vectors_ * vector_stride_).with_stride(padded_vectors_),
      .step = joined_.stride};
}

}  // namespace roundel::recommender::gpu

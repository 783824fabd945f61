#include "recommender/cuda/dense_layers.h"

namespace roundel::recommender::gpu {
namespace {

using Kind = LayerShape::Kind;

Product::Operand transposed(Product::Operand operand) {
  operand.transposed = true;
  return operand;
}

}  // namespace

void DenseLayers::refresh() const {
  if (rounded_ == nullptr) return;
  device_.launch(kernels::Copy{
      .from = {values_, 1}, .to = factors(0, 1), .rows = plane_floats_, .columns = 1});
}

void DenseLayers::update(const embedding::Update& update) const {
  device_.launch(kernels::UpdateDense{values_, gradients_, rounded_, plane_floats_, update});
}

void DenseLayers::forward(const Layer& layer) {
  const Kind kind = layer.shape.kind;
  const bool adds_bias = kind == Kind::kHidden || kind == Kind::kCrossUp;
  device_.multiply({.left = {layer.input},
                    .right = {factors(layer.start, layer.stride)},
                    .result = {layer.output},
                    .rows = samples_,
                    .columns = layer.padded_outputs,
                    .terms = layer.shape.inputs,
                    .bias = adds_bias ? factors(layer.bias_start(), 0).data : nullptr,
                    .relu = kind == Kind::kHidden});
}

void DenseLayers::forward_bottom(const Batch& batch) {
  samples_ = batch.samples;
  if (samples_ == 0) return;
  const std::size_t features = architecture_.numerical_features;
  device_.launch(kernels::Copy{.from = {const_cast<float*>(batch.numerical), features},
                               .to = layers_.front().input,
                               .rows = samples_,
                               .columns = features});
  for (std::size_t i = 0; i < first_cross_; ++i) forward(layers_[i]);
}

void DenseLayers::forward_top(const Batch& batch, float weight) {
  if (samples_ == 0) {
    return zero_on_gpu(device_.stream(), gradients_, gradients().size_bytes());
  }
  is_dot() ? forward_dot() : forward_cross();
  for (std::size_t i = first_top_; i < layers_.size(); ++i) forward(layers_[i]);
  const Layer& last = layers_.back();
  device_.launch(kernels::Loss{.products = last.output,
                               .bias = values_ + last.bias_start(),
                               .labels = batch.labels,
                               .weight = weight,
                               .logits = logits_,
                               .losses = losses_,
                               .gradient = last.output_gradient,
                               .rows = samples_});
  sum_rows(losses_, samples_, 1, loss());
}

void DenseLayers::forward_dot() {
  device_.multiply({.left = vectors_in(joined_),
                    .right = transposed(vectors_in(joined_)),
                    .result = pairs(),
                    .rows = starts_.size() + 1,
                    .columns = padded_vectors_,
                    .terms = vector_stride_,
                    .batch = samples_});
  const Layer& top = layers_[first_top_];
  device_.launch(kernels::Gather{joined_, top.input, top_sources_, samples_, top.shape.inputs});
}

// x_{l+1} = x_0 * y_l + x_l, where y_l = x_l U V + b. Each x is the input of the layer after it.
void DenseLayers::forward_cross() {
  for (std::size_t down = first_cross_; down < first_top_; down += 2) {
    forward(layers_[down]);
    forward(layers_[down + 1]);
    device_.launch(kernels::CrossForward{.first = joined_,
                                         .y = layers_[down + 1].output,
                                         .x = layers_[down].input,
                                         .next = layers_[down + 2].input,
                                         .rows = samples_,
                                         .columns = joined_.stride});
  }
}

void DenseLayers::sum_rows(const float* values, std::size_t rows, std::size_t columns,
                           float* sums) const {
  for (; rows > kRowsOfSum; rows = divide_up(rows, kRowsOfSum)) {
    float* level = values == chunk_sums_ ? spare_sums_ : chunk_sums_;
    device_.launch(kernels::SumRows{values, level, rows, columns, kRowsOfSum});
    values = level;
  }
  device_.launch(kernels::SumRows{values, sums, rows, columns, kRowsOfSum});
}

void DenseLayers::finish_bias_gradient(const Layer& layer) const {
  sum_rows(chunk_sums_, divide_up(samples_, kernels::kSamplesOfThread), layer.padded_outputs,
           gradients_ + layer.bias_start());
}

void DenseLayers::gate(const Layer& layer, const Matrix& from, const Matrix& addend) const {
  device_.launch(kernels::Gate{.from = from,
                               .addend = addend,
                               .gate = layer.shape.kind == Kind::kHidden ? layer.output : Matrix{},
                               .to = layer.output_gradient,
                               .sums = chunk_sums_,
                               .rows = samples_,
                               .columns = layer.padded_outputs,
                               .outputs = layer.shape.outputs});
  finish_bias_gradient(layer);
}

void DenseLayers::backward(const Layer& layer, const Matrix& input_gradient, bool accumulate) {
  device_.multiply({.left = transposed({layer.input}),
                    .right = {layer.output_gradient},
                    .result = {{gradients_ + layer.start, layer.stride}},
                    .rows = layer.shape.inputs,
                    .columns = layer.padded_outputs,
                    .terms = samples_});
  if (input_gradient.data == nullptr) return;
  device_.multiply({.left = {layer.output_gradient},
                    .right = transposed({factors(layer.start, layer.stride)}),
                    .result = {input_gradient},
                    .rows = samples_,
                    .columns = layer.shape.inputs,
                    .terms = layer.padded_outputs,
                    .accumulate = accumulate});
}

/// The last layer's gradient has passed its gate.
void DenseLayers::backward_mlp(std::size_t first, std::size_t end, const Matrix& input_gradient) {
  for (std::size_t i = end - 1; i > first; --i) {
    const Layer& before = layers_[i - 1];
    backward(layers_[i], before.output_gradient);
    gate(before, before.output_gradient);
  }
  backward(layers_[first], input_gradient);
}

void DenseLayers::backward_top() {
  if (samples_ == 0) return;
  gate(layers_.back(), layers_.back().output_gradient);
  backward_mlp(first_top_, layers_.size(), top_gradient_);
  is_dot() ? backward_dot() : backward_cross();
}

void DenseLayers::backward_bottom() {
  if (samples_ == 0) return;
  gate(layers_[first_cross_ - 1], joined_gradient_, is_dot() ? top_gradient_ : Matrix{});
  backward_mlp(0, first_cross_, {});
}

// The pairs' gradients, as a symmetric matrix, times the vectors.
void DenseLayers::backward_dot() {
  const std::size_t count = starts_.size() + 1;
  device_.launch(kernels::Gather{top_gradient_, pairs().matrix.with_stride(joined_.stride),
                                 pair_sources_, samples_, count * padded_vectors_});
  device_.multiply({.left = pairs(),
                    .right = vectors_in(joined_),
                    .result = vectors_in(joined_gradient_),
                    .rows = count,
                    .columns = vector_stride_,
                    .terms = padded_vectors_,
                    .batch = samples_});
}

void DenseLayers::backward_cross() {
  for (std::size_t end = first_top_; end > first_cross_; end -= 2) {
    const Layer& up = layers_[end - 1];
    const Layer& down = layers_[end - 2];
    device_.launch(kernels::CrossBackward{.first = joined_,
                                          .y = up.output,
                                          .flowing = joined_gradient_,
                                          .factor = factor_gradient_,
                                          .sums = chunk_sums_,
                                          .rows = samples_,
                                          .columns = up.padded_outputs,
                                          .is_first_layer = end - 2 == first_cross_,
                                          .is_last_layer = end == first_top_});
    finish_bias_gradient(up);
    backward(up, down.output_gradient);
    backward(down, joined_gradient_, /*accumulate=*/true);
  }
}

}  // namespace roundel::recommender::gpu

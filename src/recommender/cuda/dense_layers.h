#pragma once

// The dense part of DLRM and DCNv2 on a GPU. A rank's samples go through each layer together, and
// what flows between the layers is stored as the element of the products' factors.
//
// A layer's outputs are padded to a multiple of kLanes, which tensor cores need. The weights and
// gradients of the padding are zero and stay so.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "recommender/cuda/batches.h"
#include "recommender/cuda/memory.h"
#include "recommender/model/architecture.h"

namespace roundel::recommender::gpu {

class DenseLayers {
 public:
  /// For up to `samples` at once. `memory` must outlive this.
  DenseLayers(Memory& memory, Architecture architecture, const Model::Options& options,
              std::size_t samples);

  /// As `Parameters::values`. Call `refresh` after writing to them.
  [[nodiscard]] std::span<float> values() const { return {values_, plane_floats_ * planes_}; }
  void refresh() const;
  /// As `Parameters::gradients`, and then the loss, so that one sum over the ranks serves both.
  [[nodiscard]] std::span<float> gradients() const { return {gradients_, plane_floats_ + 1}; }
  /// The sum over the last batch's samples.
  [[nodiscard]] float* loss() const { return gradients_ + plane_floats_; }
  [[nodiscard]] const float* logits() const { return logits_; }

  /// A row for each sample, with the bottom MLP's output and then the embeddings.
  [[nodiscard]] const Matrix& joined() const { return joined_; }
  [[nodiscard]] const Matrix& joined_gradient() const { return joined_gradient_; }
  /// By table, where its embedding starts in a row of either.
  [[nodiscard]] std::span<const std::size_t> starts() const { return starts_; }

  // A step is these calls in order. The embeddings are written after the first, whose padding would
  // overwrite them, and their gradients can be read after the third. The gradients are those of
  // `weight` times the loss.
  void forward_bottom(const Batch& batch);
  void forward_top(const Batch& batch, float weight);
  void backward_top();
  void backward_bottom();
  void update(const embedding::Update& update) const;

 private:
  /// What one thread adds up in each level of a sum over the samples, but the first.
  static constexpr std::size_t kRowsOfSum = 64;

  struct Layer {
    LayerShape shape;
    std::size_t padded_outputs = 0;
    /// Where its kernel starts in a plane, and the floats from one row to the next.
    std::size_t start = 0;
    std::size_t stride = 0;
    Matrix input{};
    Matrix output{};
    /// Of the output before its ReLU. For a cross layer's V it overwrites the output.
    Matrix output_gradient{};

    [[nodiscard]] std::size_t bias_start() const { return start + shape.inputs * stride; }
  };

  void lay_out_layers(Memory& memory, std::size_t samples);
  void lay_out_dot(Memory& memory, std::size_t samples);

  [[nodiscard]] bool is_dot() const { return architecture_.interaction == Interaction::kDot; }
  /// The weights as factors.
  [[nodiscard]] Matrix factors(std::size_t start, std::size_t stride) const;
  /// Each sample's vectors, as a matrix of a batch.
  [[nodiscard]] Product::Operand vectors_in(const Matrix& matrix) const;
  /// Likewise their products, or those products' gradients.
  [[nodiscard]] Product::Operand pairs() const;

  void forward(const Layer& layer);
  void forward_dot();
  void forward_cross();

  void sum_rows(const float* values, std::size_t rows, std::size_t columns, float* sums) const;
  void finish_bias_gradient(const Layer& layer) const;
  /// Takes the gradient of the layer's output, from the sum of two matrices, back through its ReLU.
  void gate(const Layer& layer, const Matrix& from, const Matrix& addend = {}) const;
  /// The gradients of the kernel, and of the input unless that is null.
  void backward(const Layer& layer, const Matrix& input_gradient, bool accumulate = false);
  void backward_mlp(std::size_t first, std::size_t end, const Matrix& input_gradient);
  void backward_dot();
  void backward_cross();

  Device& device_;
  Architecture architecture_;
  Element element_;
  std::size_t planes_;
  bool trains_;
  std::vector<Layer> layers_;
  /// Positions among the layers. They are equal if there is no cross layer.
  std::size_t first_cross_;
  std::size_t first_top_;
  std::vector<std::size_t> starts_;

  std::size_t plane_floats_ = 0;
  float* values_ = nullptr;
  float* gradients_ = nullptr;
  /// The weights as bfloat16, or null.
  void* rounded_ = nullptr;

  std::size_t samples_ = 0;
  Matrix joined_;
  Matrix joined_gradient_;
  /// Of the top MLP's input.
  Matrix top_gradient_;
  /// Cross only: what x_0 receives through the element-wise products.
  Matrix factor_gradient_;
  float* logits_ = nullptr;
  float* losses_ = nullptr;
  /// The levels of a sum over the samples take turns in these.
  float* chunk_sums_ = nullptr;
  float* spare_sums_ = nullptr;

  // Dot only. A row of `joined_` has `padded_vectors_` vectors, and then their products.
  std::size_t vector_stride_ = 0;
  std::size_t padded_vectors_ = 0;
  const std::int32_t* top_sources_ = nullptr;
  const std::int32_t* pair_sources_ = nullptr;
};

}  // namespace roundel::recommender::gpu

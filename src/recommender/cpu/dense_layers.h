#pragma once

// The dense part of DLRM and DCNv2. A rank's samples go through it in *passes*, which bound the
// memory for activations. A pass has two phases:
//
//   1. Each thread takes a *stripe* of samples all the way forward and back, while it is in cache.
//   2. Each thread takes a *block* of some weight gradient, and sums it over the whole pass.
//
// So threads never add to the same value, and the result does not depend on which took what.

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "embedding/router.h"
#include "embedding/thread_pool.h"
#include "recommender/cpu/activations.h"
#include "recommender/cpu/dot_interaction.h"
#include "recommender/cpu/multiplier.h"
#include "recommender/model/input.h"
#include "recommender/model/parameters.h"
#include "recommender/model/precision.h"

namespace roundel::recommender {

class DenseLayers {
 public:
  struct Options {
    std::size_t planes = 1;
    Precision precision = Precision::kFloat32;
    /// The most samples that one call will bring.
    std::size_t samples = 1;
  };

  DenseLayers(Architecture architecture, const Options& options, embedding::Router& router,
              embedding::ThreadPool& pool);

  static std::size_t weight_floats(const Architecture& architecture, const Options& options);
  static std::size_t activation_floats(const Architecture& architecture, const Options& options,
                                       std::size_t threads);

  /// Call `refresh` after writing to the weights.
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }
  void refresh() { update_rows(nullptr); }

  /// Returns the sum of the losses of samples whose embeddings are in the router.
  double predict(const Samples& samples) { return run(samples, std::nullopt); }
  /// Also leaves the gradients of `weight` times that sum in the parameters and in the router.
  double differentiate(const Samples& samples, float weight) { return run(samples, weight); }
  /// Of the last of those calls.
  [[nodiscard]] std::span<const float> logits() const { return logits_; }

  void update(const embedding::Update& update) { update_rows(&update); }

 private:
  struct Worker {
    std::unique_ptr<Multiplier> multiplier;
    std::optional<DotInteraction> dot;
  };
  struct Stripe {
    /// Its first row in the activations, and the first of the rank's samples that it holds.
    std::size_t row = 0;
    std::size_t sample = 0;
    std::size_t count = 0;

    [[nodiscard]] Matrix of(const Matrix& matrix) const { return matrix.row_range(row, count); }
  };
  struct Block {
    std::size_t layer = 0;
    std::size_t row = 0;
    std::size_t rows = 0;
    std::size_t column = 0;
    std::size_t columns = 0;
  };

  double run(const Samples& samples, std::optional<float> weight);
  void cut_stripes(std::size_t first_sample, std::size_t count);
  void cut_blocks();
  void sum_block(const Block& block, std::size_t samples, bool accumulate, Worker& worker);
  void update_rows(const embedding::Update* update);

  void forward(const Samples& samples, const Stripe& stripe, Worker& worker);
  void forward_layers(std::size_t first, std::size_t end, const Stripe& stripe, Worker& worker);
  void load_vectors(const Stripe& stripe, std::size_t i, float* row) const;
  void forward_dot(const Stripe& stripe, const DotInteraction& dot);
  void forward_cross(const Stripe& stripe, Worker& worker);

  void backward(const Samples& samples, float weight, const Stripe& stripe, Worker& worker);
  void backward_mlp(std::size_t first, std::size_t end, const Stripe& stripe, Worker& worker);
  void store_gradients(const Stripe& stripe, std::size_t i, const float* row) const;
  void backward_dot(const Stripe& stripe, const DotInteraction& dot);
  void backward_cross(const Stripe& stripe, Worker& worker);

  Architecture architecture_;
  embedding::Router& router_;
  embedding::ThreadPool& pool_;
  Parameters parameters_;
  std::vector<Buffer> prepared_;  // By layer.
  /// Positions among the layers. They are equal if there is no cross layer.
  std::size_t first_cross_;
  std::size_t first_top_;
  /// Where each embedding starts in a sample's vectors, after the bottom MLP's output.
  std::vector<std::size_t> starts_;

  std::size_t pass_samples_;
  Activations activations_;
  std::vector<float> logits_;
  std::vector<float> losses_;

  std::vector<Worker> workers_;
  std::vector<Stripe> stripes_;
  std::vector<Block> gradient_blocks_;
  std::vector<Block> update_blocks_;
};

}  // namespace roundel::recommender

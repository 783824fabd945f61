#pragma once

#include <cstddef>
#include <vector>

#include "recommender/model/architecture.h"
#include "recommender/model/matrix.h"

namespace roundel::recommender {

/// What flows between the dense layers, for `rows` samples. Matrices that are the same memory are
/// what connects one layer to the next.
class Activations {
 public:
  struct Layer {
    Matrix input;
    Matrix output;
    /// Of the output before its ReLU. For a cross layer's V it overwrites the output.
    Matrix output_gradient;
  };

  Activations(const Architecture& architecture, std::size_t rows);

  static std::size_t floats_needed(const Architecture& architecture, std::size_t rows);

  /// As `Architecture::layers`.
  std::vector<Layer> layers;
  /// The gradient of the top MLP's input, and then of each cross layer's in turn.
  Matrix top_gradient;
  /// Cross only: what x_0 receives through the element-wise products.
  Matrix factor_gradient;

 private:
  Activations() = default;
  /// Returns the floats used. With null `memory` it only counts.
  std::size_t lay_out(const Architecture& architecture, std::size_t rows, float* memory);

  Buffer memory_;
};

}  // namespace roundel::recommender

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "embedding/row_kernels.h"
#include "embedding/thread_pool.h"
#include "recommender/model/architecture.h"
#include "recommender/model/matrix.h"

namespace roundel::recommender {

/// The weights of the dense layers, with their optimizer state and gradients. Each of those is one
/// run of memory, in which a layer is its kernel's rows followed by its bias. Padding stays zero.
class Parameters {
 public:
  /// See `embedding::planes_of`.
  Parameters(std::vector<LayerShape> layers, std::size_t planes);

  /// The floats in one plane.
  static std::size_t floats_needed(std::span<const LayerShape> layers);

  [[nodiscard]] const std::vector<LayerShape>& layers() const { return layers_; }

  /// [inputs, outputs].
  [[nodiscard]] Matrix kernel(std::size_t layer, std::size_t plane = 0) const {
    return kernel_in(values_.data() + plane * size_, layer);
  }
  [[nodiscard]] Matrix kernel_gradient(std::size_t layer) const {
    return kernel_in(gradients_.data(), layer);
  }
  /// The bias that goes with either of those, as one row.
  static Matrix bias_of(const Matrix& kernel) { return kernel.row_range(kernel.rows, 1); }

  [[nodiscard]] std::span<float> values() const { return {values_.data(), values_.size()}; }
  [[nodiscard]] std::span<float> gradients() const { return {gradients_.data(), size_}; }

  /// The weights depend on `key` and the architecture alone.
  void randomize(std::uint64_t key, embedding::ThreadPool& pool) const;
  /// Updates some rows of a kernel. The bias goes with the last.
  void update(std::size_t layer, std::size_t first_row, std::size_t rows,
              const embedding::Update& update) const;

 private:
  [[nodiscard]] Matrix kernel_in(float* plane, std::size_t layer) const;

  std::vector<LayerShape> layers_;
  std::vector<std::size_t> starts_;
  std::size_t size_;
  Buffer values_;
  Buffer gradients_;
};

}  // namespace roundel::recommender

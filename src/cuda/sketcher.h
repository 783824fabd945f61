#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cuda/gpu.h"

namespace roundel::cuda {

/// The sketches of roundel/replicas.h, for weights on a GPU. The host does not wait for `stream`.
class Sketcher {
 public:
  /// Queues the kernels. `gradients` has one for each of the weights, or none.
  Sketcher(CudaStream stream, std::span<const ConstTensorView> weights,
           std::span<const ConstTensorView> gradients, std::size_t block,
           std::span<const float> coefficients);

  /// Nothing until the kernels have run.
  [[nodiscard]] std::optional<std::vector<float>> take() const;

 private:
  Stream copies_;
  std::size_t values_ = 0;
  std::shared_ptr<void> sketches_;
  std::optional<Event> end_;
};

}  // namespace roundel::cuda

#include "cuda/sketcher.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "cuda/launch.h"
#include "roundel/replicas.h"

namespace roundel::cuda {

static_assert(kSketchColumns == kernels::kThreadsPerBlock &&
              kSketchProjections == kernels::Sketch::kProjections);

Sketcher::Sketcher(CudaStream stream, std::span<const ConstTensorView> weights,
                   std::span<const ConstTensorView> gradients, std::size_t block,
                   std::span<const float> coefficients)
    : copies_(stream.device) {
  std::size_t most_blocks = 0;
  for (const ConstTensorView& each : weights) {
    const std::size_t blocks = divide_up(element_count(each.shape), block);
    most_blocks = std::max(most_blocks, blocks);
    values_ += blocks * kSketchValues;
  }
  if (values_ == 0) return;

  // A copy from the host may wait for its stream, so it gets one that is idle.
  const auto uploaded = allocate(coefficients.size_bytes(), copies_.get(), stream);
  upload(copies_.get(), coefficients.data(), uploaded.get(), coefficients.size_bytes());
  const auto columns = allocate(most_blocks * 2 * kSketchColumns * sizeof(float), stream, stream);
  const auto flags = allocate(weights.size() * sizeof(std::uint32_t), stream, stream);
  fill(stream, static_cast<std::byte*>(flags.get()), weights.size(), sizeof(std::uint32_t), 0);
  sketches_ = allocate(values_ * sizeof(float), stream, copies_.get());

  kernels::Sketch sketch{};
  sketch.coefficients = static_cast<const float*>(uploaded.get());
  sketch.columns = static_cast<float*>(columns.get());
  sketch.sketches = static_cast<float*>(sketches_.get());
  sketch.block = block;
  for (std::size_t index = 0; index < weights.size(); ++index) {
    sketch.weights = static_cast<const char*>(weights[index].data);
    sketch.type = kernel_type(weights[index].dtype);
    sketch.count = element_count(weights[index].shape);
    sketch.has_gradient = static_cast<std::uint32_t*>(flags.get()) + index;
    if (!gradients.empty()) {
      sketch.gradient = static_cast<const char*>(gradients[index].data);
      sketch.gradient_type = kernel_type(gradients[index].dtype);
    }
    const std::size_t blocks = divide_up(sketch.count, block);
    if (blocks == 0) continue;
    launch(stream, Kernel::kSketchColumns, blocks, &sketch);
    launch(stream, Kernel::kSketchBlocks,
           divide_up(blocks * kSketchValues, kernels::kThreadsPerBlock), &sketch);
    sketch.sketches += blocks * kSketchValues;
  }
  // The sketches are then freed after the kernels, even if they are never taken.
  end_.emplace(stream).hold_back(copies_.get());
}

std::optional<std::vector<float>> Sketcher::take() const {
  if (end_ && !end_->reached()) return std::nullopt;
  std::vector<float> sketches(values_);
  download(copies_.get(), sketches_.get(), sketches.data(), values_ * sizeof(float));
  return sketches;
}

}  // namespace roundel::cuda

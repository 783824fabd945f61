#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::embedding {

enum class Optimizer : std::uint8_t { kSgd, kAdam };

/// The floats that are kept for each weight: itself, and Adam's two moments.
constexpr std::size_t planes_of(Optimizer optimizer) {
  return optimizer == Optimizer::kAdam ? 3 : 1;
}

/// One step of an optimizer.
struct Update {
  Optimizer optimizer = Optimizer::kSgd;
  /// For Adam it includes the correction of the moments' bias.
  float rate = 0;
  float beta1 = 0;
  float beta2 = 0;
  float epsilon = 1e-7f;
};

}  // namespace roundel::embedding

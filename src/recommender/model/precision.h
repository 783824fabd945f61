#pragma once

#include <cstdint>

namespace roundel::recommender {

/// Of the factors of matrix products. Sums are float32 in each case.
enum class Precision : std::uint8_t {
  /// Which a GPU rounds to TF32.
  kFloat32,
  kBfloat16,
  /// For CPUs: the same rounding and the same oneDNN calls, on values widened again to float32.
  kEmulatedBfloat16,
};

}  // namespace roundel::recommender

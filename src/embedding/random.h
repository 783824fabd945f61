#pragma once

#include <cstdint>

namespace roundel::embedding {

/// A random key that depends on `key` and `index` alone: step `index + 1` of SplitMix64. Weights
/// that are drawn by position in this way do not depend on which rank or thread draws them.
constexpr std::uint64_t derive_key(std::uint64_t key, std::uint64_t index) {
  std::uint64_t bits = key + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace roundel::embedding

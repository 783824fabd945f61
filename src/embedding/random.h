#pragma once

#include <cstdint>

namespace roundel::embedding {

/// Number `position` of the SplitMix64 sequence that starts from `key`. It can serve as a key too.
/// What is drawn by position in this way does not depend on which rank or thread draws it.
constexpr std::uint64_t random_bits(std::uint64_t key, std::uint64_t position) {
  std::uint64_t bits = key + (position + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

/// A weight from (-bound, bound), never 0, given the `random_bits` of its row.
constexpr float random_weight(std::uint64_t row_key, std::uint32_t column, float bound) {
  // MurmurHash3's finalizer has 32-bit products, which the compiler vectorises.
  auto bits = static_cast<std::uint32_t>(row_key) + column * 0x9E3779B9U;
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6BU + static_cast<std::uint32_t>(row_key >> 32);
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U;
  bits ^= bits >> 16;
  return static_cast<float>((static_cast<std::int32_t>(bits) >> 7) | 1) * (bound / (1U << 24));
}

}  // namespace roundel::embedding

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

}  // namespace roundel::embedding

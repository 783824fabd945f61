#pragma once

// Random numbers that are functions of a key and a position, so that any thread or rank can draw
// any of them.

#include <cstddef>
#include <cstdint>
#include <span>

#include "embedding/random.h"

namespace roundel::data {

using embedding::random_bits;

/// In [0, bound).
constexpr std::size_t random_below(std::size_t bound, std::uint64_t key, std::uint64_t position) {
  return static_cast<std::size_t>((__uint128_t{random_bits(key, position)} * bound) >> 64);
}

/// Ids floor(x) - 1, where x has a density proportional to x^-alpha on [1, cardinality + 1).
struct PowerLaw {
  PowerLaw(std::int64_t cardinality, double alpha);

  /// Draws numbers `first`, `first + 1`, ... of a key's sequence, alike on every instruction set.
  void draw(std::uint64_t key, std::uint64_t first, std::span<std::int32_t> ids) const;

  // x = (origin + slope * u)^power, for u uniform on (0, 1).
  float origin;
  float slope;
  float power;
  std::int32_t last_id;
};

}  // namespace roundel::data

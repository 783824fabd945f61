#pragma once

#include <algorithm>
#include <cstddef>

namespace roundel {

inline constexpr std::size_t kCacheLine = 64;

constexpr std::size_t divide_up(std::size_t value, std::size_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
  return divide_up(value, multiple) * multiple;
}

/// Where share `index` begins when `total` is dealt as evenly as possible among `shares`, the first
/// ones getting the remainder. `index == shares` gives `total`.
constexpr std::size_t share_begin(std::size_t total, std::size_t shares, std::size_t index) {
  return index * (total / shares) + std::min(index, total % shares);
}

}  // namespace roundel

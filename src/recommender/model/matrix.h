#pragma once

#include <cstddef>

#include "core/arithmetic.h"
#include "embedding/buffer.h"

namespace roundel::recommender {

using embedding::Buffer;

/// Rows are padded to a multiple of this, which is a cache line and the widest vector. Kernels read
/// and write the padding, and so need no code for a ragged edge.
inline constexpr std::size_t kPadding = 16;

constexpr std::size_t padded(std::size_t columns) { return round_up(columns, kPadding); }

/// Borrowed, row-major floats.
struct Matrix {
  float* data = nullptr;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t stride = 0;

  [[nodiscard]] float* row(std::size_t index) const { return data + index * stride; }
  [[nodiscard]] Matrix row_range(std::size_t first, std::size_t count) const {
    return {.data = row(first), .rows = count, .columns = columns, .stride = stride};
  }
  [[nodiscard]] Matrix column_range(std::size_t first, std::size_t count) const {
    return {.data = data + first, .rows = rows, .columns = count, .stride = stride};
  }
};

/// A long row takes an odd number of cache lines, so that a column is spread over the cache's sets.
constexpr std::size_t stride_for(std::size_t columns) {
  const std::size_t lines = padded(columns) / kPadding;
  return (lines < 8 ? lines : lines | 1) * kPadding;
}

}  // namespace roundel::recommender

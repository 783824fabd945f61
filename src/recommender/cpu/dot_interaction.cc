#include "recommender/cpu/dot_interaction.h"

#include <algorithm>
#include <cstring>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "recommender/cpu/dot_interaction.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle): how Highway dispatches.
#include "recommender/cpu/tile-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace roundel::recommender::HWY_NAMESPACE {
namespace {

/// The first `columns` of up to kTileRows rows of c = a b, from `row` on.
HWY_NOINLINE void multiply_rows(const Matrix& a, const Matrix& b, const Matrix& c, std::size_t row,
                                std::size_t columns) {
  for (std::size_t column = 0; column < columns; column += kTileColumns) {
    multiply_tile({.a = a.row(row),
                   .a_stride = a.stride,
                   .a_step = 1,
                   .b = b.data + column,
                   .b_step = b.stride,
                   .c = c.row(row) + column,
                   .c_stride = c.stride,
                   .rows = std::min(kTileRows, c.rows - row),
                   .terms = a.columns},
                  columns - column);
  }
}

void pair_products(const Matrix& vectors, const Matrix& transposed, const Matrix& products,
                   float* pairs) {
  for (std::size_t row = 0; row < vectors.rows; row += 4) {
    for (std::size_t column = 0; column < vectors.columns; column += 4) {
      transpose_quad(vectors.row(row) + column, vectors.stride, transposed.row(column) + row,
                     transposed.stride);
    }
  }
  for (std::size_t row = 1; row < vectors.rows; row += kTileRows) {
    multiply_rows(vectors, transposed, products, row, std::min(row + kTileRows, vectors.rows) - 1);
  }
  for (std::size_t row = 1; row < vectors.rows; pairs += row++) {
    std::memcpy(pairs, products.row(row), row * sizeof(float));
  }
}

void vector_gradients(const Matrix& vectors, const float* pairs, const Matrix& symmetric,
                      const Matrix& gradients) {
  // The diagonal stays zero.
  for (std::size_t row = 1; row < vectors.rows; pairs += row++) {
    std::memcpy(symmetric.row(row), pairs, row * sizeof(float));
    for (std::size_t column = 0; column < row; ++column) symmetric.row(column)[row] = pairs[column];
  }
  for (std::size_t row = 0; row < vectors.rows; row += kTileRows) {
    multiply_rows(symmetric, vectors, gradients, row, vectors.columns);
  }
}

}  // namespace
}  // namespace roundel::recommender::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::recommender {

HWY_EXPORT(pair_products);
HWY_EXPORT(vector_gradients);

DotInteraction::DotInteraction(std::size_t count, std::size_t width)
    : memory_(padded(count) * (3 * padded(width) + 2 * padded(count))) {
  float* next = memory_.data();
  const auto take = [&](std::size_t rows, std::size_t columns) {
    const Matrix matrix{.data = next, .rows = rows, .columns = columns, .stride = padded(columns)};
    next += padded(rows) * padded(columns);
    return matrix;
  };
  vectors_ = take(count, width);
  transposed_ = take(width, count);
  products_ = take(count, count);
  symmetric_ = take(count, count);
  gradients_ = take(count, width);
}

void DotInteraction::forward(float* pairs) const {
  HWY_DYNAMIC_DISPATCH(pair_products)(vectors_, transposed_, products_, pairs);
}

const Matrix& DotInteraction::backward(const float* pair_gradients) const {
  HWY_DYNAMIC_DISPATCH(vector_gradients)(vectors_, pair_gradients, symmetric_, gradients_);
  return gradients_;
}

}  // namespace roundel::recommender
#endif

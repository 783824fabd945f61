// The innermost loop of every float32 matrix product.
// Highway includes this file once for each instruction set; the guard toggles with it.

#if defined(ROUNDEL_RECOMMENDER_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ROUNDEL_RECOMMENDER_TILE_INL_H
#undef ROUNDEL_RECOMMENDER_TILE_INL_H
#else
#define ROUNDEL_RECOMMENDER_TILE_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include <hwy/highway.h>

#include "recommender/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace roundel::recommender::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kPadding>;
inline constexpr std::size_t kLanes = hn::MaxLanes(Floats());

// A tile's sums take 12 of AVX2's 16 registers, or 24 of the 32 that AVX-512 and NEON have.
inline constexpr std::size_t kTileRows = 6;
inline constexpr std::size_t kTileVectors = kLanes == 8 ? 2 : 4;
inline constexpr std::size_t kTileColumns = kTileVectors * kLanes;

/// c = a b, for up to kTileRows by kTileColumns of c. A `step` leads from one term to the next.
struct Tile {
  const float* a = nullptr;
  std::size_t a_stride = 0;
  std::size_t a_step = 0;
  const float* b = nullptr;
  std::size_t b_step = 0;
  float* c = nullptr;
  std::size_t c_stride = 0;
  std::size_t rows = 0;
  std::size_t terms = 0;
  Epilogue epilogue{};
};

template <std::size_t kVectors>
HWY_INLINE void finish_row(const Tile& tile, std::size_t row,
                           const std::array<hn::Vec<Floats>, kVectors>& sums) {
  const Floats d;
  const Epilogue& epilogue = tile.epilogue;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kVectors; ++i) {
    const std::size_t at = row * tile.c_stride + i * kLanes;
    auto sum = sums[i];
    if (epilogue.accumulate) sum = hn::Add(sum, hn::LoadU(d, tile.c + at));
    if (epilogue.bias != nullptr) sum = hn::Add(sum, hn::LoadU(d, epilogue.bias + i * kLanes));
    // Not Max, which could hide a NaN.
    if (epilogue.relu) sum = hn::IfThenZeroElse(hn::Lt(sum, hn::Zero(d)), sum);
    if (epilogue.gate != nullptr) {
      sum = hn::IfThenZeroElse(hn::Eq(hn::LoadU(d, epilogue.gate + at), hn::Zero(d)), sum);
    }
    hn::StoreU(sum, d, tile.c + at);
  }
}

template <std::size_t kVectors>
HWY_INLINE void multiply_tile_of(const Tile& tile) {
  const Floats d;
  std::array<std::array<hn::Vec<Floats>, kVectors>, kTileRows> sums;
  std::array<std::size_t, kTileRows> offsets;
#pragma GCC unroll 6
  for (std::size_t row = 0; row < kTileRows; ++row) {
    // Missing rows repeat the last, and are not stored.
    const std::size_t present = std::min(row, tile.rows - 1);
    offsets[row] = present * tile.a_stride;
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kVectors; ++i) {
      sums[row][i] = hn::Zero(d);
      if (i * kLanes % kPadding != 0) continue;
      const std::size_t at = present * tile.c_stride + i * kLanes;
      __builtin_prefetch(tile.c + at, 1);
      if (tile.epilogue.gate != nullptr) __builtin_prefetch(tile.epilogue.gate + at);
    }
  }
  const float* a = tile.a;
  const float* b = tile.b;
#pragma GCC unroll 4
  for (std::size_t term = 0; term < tile.terms; ++term, a += tile.a_step, b += tile.b_step) {
    std::array<hn::Vec<Floats>, kVectors> right;
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kVectors; ++i) right[i] = hn::LoadU(d, b + i * kLanes);
#pragma GCC unroll 6
    for (std::size_t row = 0; row < kTileRows; ++row) {
      const auto left = hn::Set(d, a[offsets[row]]);
#pragma GCC unroll 4
      for (std::size_t i = 0; i < kVectors; ++i) {
        sums[row][i] = hn::MulAdd(left, right[i], sums[row][i]);
      }
    }
  }
#pragma GCC unroll 6
  for (std::size_t row = 0; row < kTileRows; ++row) {
    if (row < tile.rows) finish_row<kVectors>(tile, row, sums[row]);
  }
}

/// Computes whole vectors, so up to `padded(columns)`.
template <std::size_t kVectors = kTileVectors>
HWY_INLINE void multiply_tile(const Tile& tile, std::size_t columns) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) return multiply_tile<kVectors - 1>(tile, columns);
  }
  multiply_tile_of<kVectors>(tile);
}

/// Transposes 4 by 4 floats. The compiler's own vectors have this width on every target.
HWY_INLINE void transpose_quad(const float* from, std::size_t from_stride, float* to,
                               std::size_t to_stride) {
  using Quad [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = float;
  const auto in = [&](std::size_t row) -> Quad {
    return *reinterpret_cast<const Quad*>(from + row * from_stride);
  };
  const Quad low01 = __builtin_shufflevector(in(0), in(1), 0, 4, 1, 5);
  const Quad high01 = __builtin_shufflevector(in(0), in(1), 2, 6, 3, 7);
  const Quad low23 = __builtin_shufflevector(in(2), in(3), 0, 4, 1, 5);
  const Quad high23 = __builtin_shufflevector(in(2), in(3), 2, 6, 3, 7);
  const auto out = [&](std::size_t row, Quad values) {
    *reinterpret_cast<Quad*>(to + row * to_stride) = values;
  };
  out(0, __builtin_shufflevector(low01, low23, 0, 1, 4, 5));
  out(1, __builtin_shufflevector(low01, low23, 2, 3, 6, 7));
  out(2, __builtin_shufflevector(high01, high23, 0, 1, 4, 5));
  out(3, __builtin_shufflevector(high01, high23, 2, 3, 6, 7));
}

}  // namespace roundel::recommender::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// The innermost loop of every float32 matrix product.
// Highway includes this file once for each instruction set; the guard toggles with it.

#if defined(ROUNDEL_RECOMMENDER_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ROUNDEL_RECOMMENDER_TILE_INL_H
#undef ROUNDEL_RECOMMENDER_TILE_INL_H
#else
#define ROUNDEL_RECOMMENDER_TILE_INL_H
#endif

#include <cstddef>
#include <cstring>

#include <hwy/highway.h>

#include "recommender/cpu/epilogue.h"
#include "recommender/model/matrix.h"

#define ROUNDEL_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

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

/// Calls `body(row, vector)` in straight-line code, so that the sums can stay in registers.
template <std::size_t kVectors, typename Body>
HWY_INLINE void for_each_sum(const Body& body) {
#pragma GCC unroll 6
  for (std::size_t row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kVectors; ++i) body(row, i);
  }
}

template <std::size_t kVectors>
HWY_INLINE void multiply_tile_of(const Tile& tile) {
  const Floats d;
  const Epilogue epilogue = tile.epilogue;
  float* const c = tile.c;
  // GCC inlines std::array's members too late in such a function to keep the sums in registers.
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  hn::Vec<Floats> sums[kTileRows][kVectors];
  std::size_t in_a[kTileRows];
  std::size_t in_c[kTileRows];
  // Missing rows repeat the last one, and store the same values to the same place.
  for_each_sum<1>([&](std::size_t row, std::size_t /*i*/) ROUNDEL_INLINE_LAMBDA {
    const std::size_t present = row < tile.rows ? row : tile.rows - 1;
    in_a[row] = present * tile.a_stride;
    in_c[row] = present * tile.c_stride;
  });
  for_each_sum<kVectors>([&](std::size_t row, std::size_t i) ROUNDEL_INLINE_LAMBDA {
    sums[row][i] = hn::Zero(d);
    if (i * kLanes % kPadding != 0) return;
    __builtin_prefetch(c + in_c[row] + i * kLanes, 1);
    if (epilogue.gate != nullptr) __builtin_prefetch(epilogue.gate + in_c[row] + i * kLanes);
  });

  const float* a = tile.a;
  const float* b = tile.b;
#pragma GCC unroll 4
  for (std::size_t term = 0; term < tile.terms; ++term, a += tile.a_step, b += tile.b_step) {
    for_each_sum<kVectors>([&](std::size_t row, std::size_t i) ROUNDEL_INLINE_LAMBDA {
      sums[row][i] =
          hn::MulAdd(hn::Set(d, a[in_a[row]]), hn::LoadU(d, b + i * kLanes), sums[row][i]);
    });
  }

  if (epilogue.accumulate) {
    for_each_sum<kVectors>([&](std::size_t row, std::size_t i) ROUNDEL_INLINE_LAMBDA {
      sums[row][i] = hn::Add(sums[row][i], hn::LoadU(d, c + in_c[row] + i * kLanes));
    });
  }
  if (epilogue.bias != nullptr) {
    for_each_sum<kVectors>([&](std::size_t row, std::size_t i) ROUNDEL_INLINE_LAMBDA {
      sums[row][i] = hn::Add(sums[row][i], hn::LoadU(d, epilogue.bias + i * kLanes));
    });
  }
  if (epilogue.relu) {  // Not by Max, which could hide a NaN.
    for_each_sum<kVectors>([&](std::size_t row, std::size_t i) ROUNDEL_INLINE_LAMBDA {
      sums[row][i] = hn::IfThenZeroElse(hn::Lt(sums[row][i], hn::Zero(d)), sums[row][i]);
    });
  }
  if (epilogue.gate != nullptr) {
    for_each_sum<kVectors>([&](std::size_t row, std::size_t i) ROUNDEL_INLINE_LAMBDA {
      const auto closed = hn::Eq(hn::LoadU(d, epilogue.gate + in_c[row] + i * kLanes), hn::Zero(d));
      sums[row][i] = hn::IfThenZeroElse(closed, sums[row][i]);
    });
  }
  for_each_sum<kVectors>([&](std::size_t row, std::size_t i) ROUNDEL_INLINE_LAMBDA {
    hn::StoreU(sums[row][i], d, c + in_c[row] + i * kLanes);
  });
  // NOLINTEND(modernize-avoid-c-arrays)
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

// Sums are taken in a fixed order, whatever the width of a vector, so that equal weights have equal
// sketches on every processor.

#include "kernels/sketch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/float_mode.h"
#include "kernels/kernels.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/sketch.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle): how Highway dispatches.
#include "kernels/codecs-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace roundel::kernels::HWY_NAMESPACE {
namespace {

constexpr std::size_t kPartialSums = 16;

using Floats = hn::CappedTag<float, kPartialSums>;
using Row = std::array<float, kSketchColumns>;

HWY_INLINE void add_to(float* sums, hn::Vec<Floats> terms) {
  hn::StoreU(hn::Add(hn::LoadU(Floats(), sums), terms), Floats(), sums);
}

struct Columns {
  Row sums{};
  Row squares{};

  void add(const std::byte* row, float coefficient) {
    const Floats d;
    for (std::size_t column = 0; column < kSketchColumns; column += hn::Lanes(d)) {
      request_ahead(row + column * sizeof(float));
      const auto values = load_as<float>(d, row + column * sizeof(float));
      add_to(&sums[column], hn::Mul(hn::Set(d, coefficient), values));
      add_to(&squares[column], hn::Mul(values, values));
    }
  }
};

/// The sum of `terms(column)`, which gives a vector of them, by way of kPartialSums partial ones.
template <typename Terms>
HWY_INLINE float sum_over_columns(const Terms& terms) {
  std::array<float, kPartialSums> sums{};
  for (std::size_t column = 0; column < kSketchColumns; column += hn::Lanes(Floats())) {
    add_to(&sums[column % kPartialSums], terms(column));
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

void sketch_values(DType dtype, const std::byte* source, std::size_t count,
                   std::span<const float> coefficients, std::span<float, kSketchValues> result) {
  const Floats d;
  Columns columns;
  const float* of_row = &coefficients[kSketchProjections * kSketchColumns];
  for (std::size_t begin = 0; begin < count; begin += kSketchColumns, ++of_row) {
    const std::size_t length = std::min(kSketchColumns, count - begin);
    const std::byte* row = source + begin * size_of(dtype);
    if (dtype == DType::kFloat32 && length == kSketchColumns) {
      columns.add(row, *of_row);
      continue;
    }
    Row padded{};
    auto* const bytes = reinterpret_cast<std::byte*>(padded.data());
    if (dtype == DType::kFloat32) {
      std::memcpy(bytes, row, length * sizeof(float));
    } else {
      convert(dtype, row, DType::kFloat32, bytes, length);
    }
    columns.add(bytes, *of_row);
  }

  for (std::size_t projection = 0; projection < kSketchProjections; ++projection) {
    const float* of_column = &coefficients[projection * kSketchColumns];
    result[projection] = sum_over_columns([&](std::size_t column) HWY_ATTR {
      return hn::Mul(hn::LoadU(d, of_column + column), hn::LoadU(d, &columns.sums[column]));
    });
  }
  result.back() = std::sqrt(sum_over_columns(
      [&](std::size_t column) HWY_ATTR { return hn::LoadU(d, &columns.squares[column]); }));
}

}  // namespace
}  // namespace roundel::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::kernels {

HWY_EXPORT(sketch_values);

void sketch(DType dtype, const std::byte* source, std::size_t count,
            std::span<const float> coefficients, std::span<float, kSketchValues> result) {
  const FloatMode mode;
  HWY_DYNAMIC_DISPATCH(sketch_values)(dtype, source, count, coefficients, result);
}

}  // namespace roundel::kernels
#endif

// Plain loops in a fixed order, which the compiler vectorises, so that equal weights have equal
// sketches on every processor.

#include "kernels/sketch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/float_mode.h"
#include "kernels/kernels.h"

namespace roundel::kernels {
namespace {

using Row = std::array<float, kSketchColumns>;

struct Columns {
  Row sums{};
  Row squares{};

  void add(const std::byte* row, float coefficient) {
    for (std::size_t column = 0; column < kSketchColumns; ++column) {
      float value = 0;
      std::memcpy(&value, row + column * sizeof value, sizeof value);
      sums[column] += coefficient * value;
      squares[column] += value * value;
    }
  }
};

template <typename Term>
float sum_over_columns(const Term& term) {
  std::array<float, 16> sums{};
  for (std::size_t first = 0; first < kSketchColumns; first += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += term(first + lane);
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

}  // namespace

void sketch(DType dtype, const std::byte* source, std::size_t count,
            std::span<const float> coefficients, std::span<float, kSketchValues> result) {
  const FloatMode mode;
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
    result[projection] = sum_over_columns(
        [&](std::size_t column) { return of_column[column] * columns.sums[column]; });
  }
  result.back() =
      std::sqrt(sum_over_columns([&](std::size_t column) { return columns.squares[column]; }));
}

}  // namespace roundel::kernels

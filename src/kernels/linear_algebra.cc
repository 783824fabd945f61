// The float64 products behind Adasum. They are plain loops in a fixed order, which the compiler
// vectorises, so that the sums do not depend on the width of the processor's vectors.

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/float_mode.h"
#include "kernels/kernels.h"

namespace roundel::kernels {
namespace {

constexpr std::size_t kTile = 512;
using Tile = std::array<double, kTile>;

/// Pads with zeros, so that the arithmetic need not know where the data ends.
void load_tile(DType dtype, const std::byte* source, std::size_t count, Tile& tile) {
  if (dtype == DType::kFloat64) {
    std::memcpy(tile.data(), source, count * sizeof(double));
  } else {
    convert(dtype, source, DType::kFloat64, reinterpret_cast<std::byte*>(tile.data()), count);
  }
  std::fill(tile.begin() + static_cast<std::ptrdiff_t>(count), tile.end(), 0.0);
}

double dot(const Tile& a, const Tile& b) {
  std::array<double, 8> sums{};
  for (std::size_t i = 0; i < kTile; i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

void accumulate_gram(DType dtype, Sources sources, std::size_t count, std::span<double> gram) {
  const FloatMode mode;
  std::vector<Tile> tiles(sources.size());
  for (std::size_t begin = 0; begin < count; begin += kTile) {
    for (std::size_t i = 0; i < sources.size(); ++i) {
      load_tile(dtype, sources[i] + begin * size_of(dtype), std::min(kTile, count - begin),
                tiles[i]);
      for (std::size_t j = 0; j <= i; ++j) gram[i * sources.size() + j] += dot(tiles[i], tiles[j]);
    }
  }
}

void weighted_sum(DType dtype, Sources sources, std::span<const double> weights,
                  std::byte* destination, std::size_t count) {
  const FloatMode mode;
  Tile tile;
  for (std::size_t begin = 0; begin < count; begin += kTile) {
    const std::size_t length = std::min(kTile, count - begin);
    const std::size_t at = begin * size_of(dtype);
    Tile total{};
    for (std::size_t i = 0; i < sources.size(); ++i) {
      load_tile(dtype, sources[i] + at, length, tile);
      const double weight = weights[i];
      for (std::size_t k = 0; k < kTile; ++k) total[k] += weight * tile[k];
    }
    if (dtype == DType::kFloat64) {
      std::memcpy(destination + at, total.data(), length * sizeof(double));
    } else {
      convert(DType::kFloat64, reinterpret_cast<const std::byte*>(total.data()), dtype,
              destination + at, length);
    }
  }
}

}  // namespace roundel::kernels

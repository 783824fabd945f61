#include "kernels/reduce_integers.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace roundel::kernels {
namespace {

// Small enough for the stack and the first-level cache; the loops over it vectorise.
constexpr std::size_t kTile = 512;

template <typename T>
T saturate(double value) {
  if (value >= static_cast<double>(std::numeric_limits<T>::max())) {
    return std::numeric_limits<T>::max();
  }
  if (value <= static_cast<double>(std::numeric_limits<T>::min())) {
    return std::numeric_limits<T>::min();
  }
  return static_cast<T>(value);
}

template <typename T>
void load_tile(const std::byte* source, double scale, std::span<T> tile) {
  std::memcpy(tile.data(), source, tile.size_bytes());
  if (scale == 1.0) return;
  for (T& value : tile) value = saturate<T>(static_cast<double>(value) * scale);
}

/// Folds in `Total`; `finish` turns that back into a `T`.
template <typename T, typename Total, typename Fold, typename Finish>
void reduce_tiles(double prescale, Sources sources, Destinations destinations, std::size_t count,
                  Fold fold, Finish finish) {
  std::array<T, kTile> storage;
  std::array<Total, kTile> totals;
  for (std::size_t begin = 0; begin < count; begin += kTile) {
    const std::span<T> tile(storage.data(), std::min(kTile, count - begin));
    const std::size_t at = begin * sizeof(T);
    load_tile(sources[0] + at, prescale, tile);
    std::ranges::copy(tile, totals.begin());
    for (const std::byte* source : sources.subspan(1)) {
      load_tile(source + at, prescale, tile);
      for (std::size_t i = 0; i < tile.size(); ++i) totals[i] = fold(totals[i], tile[i]);
    }
    for (std::size_t i = 0; i < tile.size(); ++i) tile[i] = finish(totals[i]);
    for (std::byte* destination : destinations) {
      std::memcpy(destination + at, tile.data(), tile.size_bytes());
    }
  }
}

template <typename T>
void reduce_typed(const Reduction& reduction, Sources sources, Destinations destinations,
                  std::size_t count) {
  const double postscale = reduction.postscale;
  const auto reduce_with = [&](auto fold) {
    reduce_tiles<T, T>(reduction.prescale, sources, destinations, count, fold, [=](T total) {
      return postscale == 1.0 ? total : saturate<T>(static_cast<double>(total) * postscale);
    });
  };
  // Unsigned, and no narrower than int, so that overflow is defined.
  using Wrapping = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
  using Wide = std::conditional_t<sizeof(T) == 8, __int128_t, std::int64_t>;
  const auto divisor = static_cast<Wide>(sources.size());

  switch (reduction.op) {
    case ReduceOp::kMin:
      return reduce_with([](T a, T b) { return std::min(a, b); });
    case ReduceOp::kMax:
      return reduce_with([](T a, T b) { return std::max(a, b); });
    case ReduceOp::kProduct:
      return reduce_with([](T a, T b) { return static_cast<T>(Wrapping(a) * Wrapping(b)); });
    case ReduceOp::kBitwiseAnd:
      return reduce_with([](T a, T b) { return static_cast<T>(a & b); });
    case ReduceOp::kBitwiseOr:
      return reduce_with([](T a, T b) { return static_cast<T>(a | b); });
    case ReduceOp::kBitwiseXor:
      return reduce_with([](T a, T b) { return static_cast<T>(a ^ b); });
    case ReduceOp::kSum:
      return reduce_with([](T a, T b) { return static_cast<T>(Wrapping(a) + Wrapping(b)); });
    default:
      return reduce_tiles<T, Wide>(
          reduction.prescale, sources, destinations, count, [](Wide a, T b) { return a + b; },
          [=](Wide total) {
            if (postscale == 1.0) return static_cast<T>(total / divisor);
            return saturate<T>(static_cast<double>(total) * postscale /
                               static_cast<double>(divisor));
          });
  }
}

}  // namespace

void reduce_integers(const Reduction& reduction, DType dtype, Sources sources,
                     Destinations destinations, std::size_t count) {
  switch (dtype) {
    case DType::kBool: {
      if (is_bitwise(reduction.op)) {
        return reduce_typed<std::uint8_t>(reduction, sources, destinations, count);
      }
      const bool all = reduction.op == ReduceOp::kMin || reduction.op == ReduceOp::kProduct;
      return reduce_typed<std::uint8_t>({.op = all ? ReduceOp::kMin : ReduceOp::kMax}, sources,
                                        destinations, count);
    }
    case DType::kUint8:
      return reduce_typed<std::uint8_t>(reduction, sources, destinations, count);
    case DType::kInt8:
      return reduce_typed<std::int8_t>(reduction, sources, destinations, count);
    case DType::kUint16:
      return reduce_typed<std::uint16_t>(reduction, sources, destinations, count);
    case DType::kInt16:
      return reduce_typed<std::int16_t>(reduction, sources, destinations, count);
    case DType::kUint32:
      return reduce_typed<std::uint32_t>(reduction, sources, destinations, count);
    case DType::kInt32:
      return reduce_typed<std::int32_t>(reduction, sources, destinations, count);
    case DType::kUint64:
      return reduce_typed<std::uint64_t>(reduction, sources, destinations, count);
    default:
      return reduce_typed<std::int64_t>(reduction, sources, destinations, count);
  }
}

}  // namespace roundel::kernels

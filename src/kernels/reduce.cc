#include <cstring>

#include "core/arithmetic.h"
#include "kernels/float_mode.h"
#include "kernels/kernels.h"
#include "kernels/reduce_integers.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle): how Highway dispatches.
#include "kernels/codecs-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace roundel::kernels::HWY_NAMESPACE {
namespace {

template <ReduceOp kOp, typename V>
HWY_INLINE V fold(V total, V next) {
  if constexpr (kOp == ReduceOp::kSum) {
    return hn::Add(total, next);
  } else if constexpr (kOp == ReduceOp::kProduct) {
    return hn::Mul(total, next);
  } else {
    // Not Min and Max, whose treatment of NaN differs between processors. Here NaN always wins.
    const auto better = kOp == ReduceOp::kMin ? hn::Lt(next, total) : hn::Gt(next, total);
    return hn::IfThenElse(hn::Or(better, hn::IsNaN(next)), next, total);
  }
}

/// Reduces from element `index` on, two vectors at a time if `kPairs`, and returns where it
/// stopped.
template <typename Codec, ReduceOp kOp, bool kPairs, typename D>
HWY_INLINE std::size_t reduce_vectors(D d, const Reduction& reduction, Sources sources,
                                      Destinations destinations, std::size_t index,
                                      std::size_t count) {
  using Lane = typename Codec::Lane;
  const bool has_prescale = reduction.prescale != 1.0;
  const bool has_postscale = reduction.postscale != 1.0;
  const auto prescale = hn::Set(d, static_cast<Lane>(reduction.prescale));
  const auto postscale = hn::Set(d, static_cast<Lane>(reduction.postscale));
  const auto load = [&](const std::byte* source) HWY_ATTR {
    const auto values = Codec::load(d, source);
    return has_prescale ? hn::Mul(values, prescale) : values;
  };

  const std::size_t stride = hn::Lanes(d) * (kPairs ? 2 : 1);
  for (; index + stride <= count; index += stride) {
    const std::size_t first_at = index * Codec::kBytes;
    const std::size_t second_at = first_at + (kPairs ? hn::Lanes(d) * Codec::kBytes : 0);
    for (std::size_t at = first_at; at <= second_at; at += kCacheLine) {
      for (const std::byte* source : sources) request_ahead(source + at);
      request_ahead(destinations[0] + at);
    }
    auto first = load(sources[0] + first_at);
    auto second = load(sources[0] + second_at);
    for (const std::byte* source : sources.subspan(1)) {
      first = fold<kOp>(first, load(source + first_at));
      second = fold<kOp>(second, load(source + second_at));
    }
    if (has_postscale) {
      first = hn::Mul(first, postscale);
      second = hn::Mul(second, postscale);
    }
    for (std::byte* destination : destinations) {
      Codec::store(d, first, destination + first_at);
      if constexpr (kPairs) Codec::store(d, second, destination + second_at);
    }
  }
  return index;
}

template <typename Codec, ReduceOp kOp>
void reduce_typed(const Reduction& reduction, Sources sources, Destinations destinations,
                  std::size_t count) {
  using Lane = typename Codec::Lane;
  const std::size_t tail = reduce_vectors<Codec, kOp, true>(hn::ScalableTag<Lane>(), reduction,
                                                            sources, destinations, 0, count);
  reduce_vectors<Codec, kOp, false>(hn::CappedTag<Lane, 1>(), reduction, sources, destinations,
                                    tail, count);
}

void reduce_floats(Reduction reduction, DType dtype, Sources sources, Destinations destinations,
                   std::size_t count) {
  if (reduction.op == ReduceOp::kAverage) {
    reduction.postscale /= static_cast<double>(sources.size());
  }
  with_codec(dtype, [&]<typename Codec>(Codec) {
    switch (reduction.op) {
      case ReduceOp::kMin:
        return reduce_typed<Codec, ReduceOp::kMin>(reduction, sources, destinations, count);
      case ReduceOp::kMax:
        return reduce_typed<Codec, ReduceOp::kMax>(reduction, sources, destinations, count);
      case ReduceOp::kProduct:
        return reduce_typed<Codec, ReduceOp::kProduct>(reduction, sources, destinations, count);
      default:
        return reduce_typed<Codec, ReduceOp::kSum>(reduction, sources, destinations, count);
    }
  });
}

}  // namespace
}  // namespace roundel::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::kernels {

HWY_EXPORT(reduce_floats);

void reduce(const Reduction& reduction, DType dtype, Sources sources, Destinations destinations,
            std::size_t count) {
  if (sources.size() == 1 && reduction.prescale == 1.0 && reduction.postscale == 1.0) {
    for (std::byte* destination : destinations) {
      if (destination != sources[0]) std::memcpy(destination, sources[0], count * size_of(dtype));
    }
    return;
  }
  const FloatMode mode;
  if (is_floating(dtype)) {
    HWY_DYNAMIC_DISPATCH(reduce_floats)(reduction, dtype, sources, destinations, count);
  } else {
    reduce_integers(reduction, dtype, sources, destinations, count);
  }
}

}  // namespace roundel::kernels
#endif

#include "kernels/float_mode.h"
#include "kernels/kernels.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/convert.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle): how Highway dispatches.
#include "kernels/codecs-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace roundel::kernels::HWY_NAMESPACE {
namespace {

/// Converts whole vectors from element `index` on, and returns where it stopped.
template <typename From, typename To, typename D>
HWY_INLINE std::size_t convert_vectors(D d, const std::byte* source, std::byte* destination,
                                       std::size_t index, std::size_t count, double scale) {
  for (; index + hn::Lanes(d) <= count; index += hn::Lanes(d)) {
    // Scaled in the source's precision, since the factor may be what brings it into range.
    const hn::Rebind<typename From::Lane, D> wide;
    auto values = From::load(wide, source + index * From::kBytes);
    if (scale != 1.0)
      values = hn::Mul(values, hn::Set(wide, static_cast<typename From::Lane>(scale)));
    if constexpr (std::is_same_v<typename From::Lane, double>) {
      To::store(d, hn::DemoteTo(d, values), destination + index * To::kBytes);
    } else {
      To::store(d, values, destination + index * To::kBytes);
    }
  }
  return index;
}

template <typename From, typename To>
void convert_typed(const std::byte* source, std::byte* destination, std::size_t count,
                   double scale) {
  using Widest = std::common_type_t<typename From::Lane, typename To::Lane>;
  const std::size_t tail = convert_vectors<From, To>(hn::Rebind<float, hn::ScalableTag<Widest>>(),
                                                     source, destination, 0, count, scale);
  convert_vectors<From, To>(hn::CappedTag<float, 1>(), source, destination, tail, count, scale);
}

void convert_any(DType from, const std::byte* source, DType to, std::byte* destination,
                 std::size_t count, double scale) {
  with_codec(from, [&]<typename From>(From) {
    with_codec(to, [&]<typename To>(To) {
      if constexpr (!std::is_same_v<From, To>) {
        convert_typed<From, To>(source, destination, count, scale);
      }
    });
  });
}

}  // namespace
}  // namespace roundel::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::kernels {

HWY_EXPORT(convert_any);

void convert(DType from, const std::byte* source, DType to, std::byte* destination,
             std::size_t count, double scale) {
  const FloatMode mode;
  HWY_DYNAMIC_DISPATCH(convert_any)(from, source, to, destination, count, scale);
}

}  // namespace roundel::kernels
#endif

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
                                       std::size_t index, std::size_t count, float scale) {
  for (; index + hn::Lanes(d) <= count; index += hn::Lanes(d)) {
    auto values = From::load(d, source + index * From::kBytes);
    if (scale != 1.0f) values = hn::Mul(values, hn::Set(d, scale));
    To::store(d, values, destination + index * To::kBytes);
  }
  return index;
}

template <typename From, typename To>
void convert_typed(const std::byte* source, std::byte* destination, std::size_t count,
                   float scale) {
  using Widest = std::common_type_t<typename From::Lane, typename To::Lane>;
  const std::size_t tail = convert_vectors<From, To>(hn::Rebind<float, hn::ScalableTag<Widest>>(),
                                                     source, destination, 0, count, scale);
  convert_vectors<From, To>(hn::CappedTag<float, 1>(), source, destination, tail, count, scale);
}

void convert_any(DType from, const std::byte* source, DType to, std::byte* destination,
                 std::size_t count, float scale) {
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
  const DefaultFloatMode mode;
  HWY_DYNAMIC_DISPATCH(convert_any)(from, source, to, destination, count,
                                    static_cast<float>(scale));
}

}  // namespace roundel::kernels
#endif

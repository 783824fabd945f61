// How each floating type is loaded into, and stored from, lanes of float or double.
// Highway includes this file once for each instruction set; the guard toggles with it.

#if defined(ROUNDEL_KERNELS_CODECS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ROUNDEL_KERNELS_CODECS_INL_H
#undef ROUNDEL_KERNELS_CODECS_INL_H
#else
#define ROUNDEL_KERNELS_CODECS_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <hwy/highway.h>

#include "roundel/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace roundel::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Starts to fetch what a loop will reach soon after `present`, which may be past its buffer's end.
/// The hardware's prefetcher stops at each page boundary, and on Xeons leaves stores waiting.
HWY_INLINE void request_ahead(const void* present) {
  constexpr std::uintptr_t kBytesAhead = 1536;
  const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(present) + kBytesAhead;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its buffer.
  __builtin_prefetch(reinterpret_cast<void*>(ahead));
}

/// Loads one `T` for each lane of `D`. A single lane goes through a variable, because only the
/// intrinsics for whole vectors are defined for any alignment.
template <typename T, typename D>
HWY_INLINE auto load_as(D /*lanes*/, const std::byte* source) {
  if constexpr (hn::MaxLanes(D()) == 1) {
    T value;
    std::memcpy(&value, source, sizeof value);
    return hn::LoadU(hn::Rebind<T, D>(), &value);
  } else {
    return hn::LoadU(hn::Rebind<T, D>(), reinterpret_cast<const T*>(source));
  }
}

template <typename T, typename D, typename V>
HWY_INLINE void store_as(D /*lanes*/, V values, std::byte* destination) {
  if constexpr (hn::MaxLanes(D()) == 1) {
    T value;
    hn::StoreU(values, hn::Rebind<T, D>(), &value);
    std::memcpy(destination, &value, sizeof value);
  } else {
    hn::StoreU(values, hn::Rebind<T, D>(), reinterpret_cast<T*>(destination));
  }
}

template <typename D>
HWY_INLINE auto load_16_bits(D d, const std::byte* source) {
  return hn::PromoteTo(hn::Rebind<std::int32_t, D>(), load_as<std::uint16_t>(d, source));
}

template <typename D, typename V>
HWY_INLINE void store_16_bits(D d, V bits, std::byte* destination) {
  store_as<std::uint16_t>(d, hn::DemoteTo(hn::Rebind<std::uint16_t, D>(), bits), destination);
}

/// Shifts right by `kBits`, rounding to nearest even. `bits` is not negative and has room to carry.
template <int kBits, typename D, typename V>
HWY_INLINE V shift_rounded(D d, V bits) {
  const V odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(d, 1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, odd), hn::Set(d, (1 << (kBits - 1)) - 1)));
}

template <typename T>
struct NativeCodec {
  using Lane = T;
  static constexpr std::size_t kBytes = sizeof(T);

  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* source) {
    return load_as<T>(d, source);
  }

  template <typename D>
  static HWY_INLINE void store(D d, hn::Vec<D> values, std::byte* destination) {
    if constexpr (std::is_same_v<hn::TFromD<D>, T>) {
      store_as<T>(d, values, destination);
    } else {
      store_as<T>(d, hn::PromoteTo(hn::Rebind<T, D>(), values), destination);
    }
  }
};

inline constexpr std::int32_t kFloat32Magnitude = 0x7FFFFFFF;
inline constexpr std::int32_t kFloat32Infinity = 0x7F800000;

/// Not Highway's conversion, which truncates in version 1.0 and so would bias every gradient.
struct Bfloat16Codec {
  using Lane = float;
  static constexpr std::size_t kBytes = 2;

  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* source) {
    return hn::BitCast(d, hn::ShiftLeft<16>(load_16_bits(d, source)));
  }

  /// What storing the values and loading them again would give.
  template <typename D>
  static HWY_INLINE hn::Vec<D> round(D d, hn::Vec<D> values) {
    return hn::BitCast(d, hn::ShiftLeft<16>(encode(d, values)));
  }

  template <typename D>
  static HWY_INLINE void store(D d, hn::Vec<D> values, std::byte* destination) {
    store_16_bits(d, encode(d, values), destination);
  }

  template <typename D>
  static HWY_INLINE auto encode(D /*lanes*/, hn::Vec<D> values) {
    const hn::Rebind<std::int32_t, D> di;
    const auto bits = hn::BitCast(di, values);
    const auto infinity = hn::Set(di, kFloat32Infinity);
    const auto magnitude = hn::And(bits, hn::Set(di, kFloat32Magnitude));
    const auto rounded = hn::IfThenElse(hn::Gt(magnitude, infinity), hn::Set(di, 0x7FC0),
                                        shift_rounded<16>(di, hn::Min(magnitude, infinity)));
    const auto sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 0x8000));
    return hn::Or(sign, rounded);
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
struct Float16Codec {
  using Lane = float;
  static constexpr std::size_t kBytes = 2;

  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* source) {
    return hn::PromoteTo(d, load_as<hwy::float16_t>(d, source));
  }

  template <typename D>
  static HWY_INLINE void store(D d, hn::Vec<D> values, std::byte* destination) {
    store_as<hwy::float16_t>(d, hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), values), destination);
  }
};
#else
/// Where the processor has no conversion, Highway's emulation loses infinities and NaNs, which a
/// loss scaler depends on.
struct Float16Codec {
  using Lane = float;
  static constexpr std::size_t kBytes = 2;
  static constexpr int kExtraMantissa = 13;
  static constexpr std::int32_t kExtraBias = (127 - 15) << 23;
  static constexpr std::int32_t kInfinity = 0x7C00;

  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* source) {
    const hn::Rebind<std::int32_t, D> di;
    const auto bits = load_16_bits(d, source);
    const auto magnitude = hn::And(bits, hn::Set(di, 0x7FFF));
    const auto aligned = hn::ShiftLeft<kExtraMantissa>(magnitude);
    // Multiplying corrects the exponent's bias and normalises subnormals in one step.
    const auto finite = hn::BitCast(di, hn::Mul(hn::BitCast(d, aligned), hn::Set(d, 0x1p112f)));
    const auto value = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kInfinity)), finite,
                                      hn::Or(aligned, hn::Set(di, kFloat32Infinity)));
    return hn::BitCast(d, hn::Or(value, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
  }

  template <typename D>
  static HWY_INLINE void store(D d, hn::Vec<D> values, std::byte* destination) {
    const hn::Rebind<std::int32_t, D> di;
    const auto bits = hn::BitCast(di, values);
    const auto magnitude = hn::And(bits, hn::Set(di, kFloat32Magnitude));
    const auto clamped = hn::Min(magnitude, hn::BitCast(di, hn::Set(d, 65536.0f)));
    const auto normal = shift_rounded<kExtraMantissa>(
        di, hn::Max(hn::Sub(clamped, hn::Set(di, kExtraBias)), hn::Zero(di)));
    // The last place of 0.5f is that of a float16 subnormal, so the addition does the rounding.
    const auto half = hn::Set(d, 0.5f);
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, clamped), half)), hn::BitCast(di, half));
    auto rounded =
        hn::IfThenElse(hn::Lt(clamped, hn::BitCast(di, hn::Set(d, 0x1p-14f))), subnormal, normal);
    rounded = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, kFloat32Infinity)), hn::Set(di, 0x7E00),
                             rounded);
    const auto sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 0x8000));
    store_16_bits(d, hn::Or(sign, rounded), destination);
  }
};
#endif

/// Calls `body` with the codec of a floating type.
template <typename Body>
HWY_INLINE void with_codec(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(Float16Codec());
    case DType::kBfloat16:
      return body(Bfloat16Codec());
    case DType::kFloat32:
      return body(NativeCodec<float>());
    default:
      return body(NativeCodec<double>());
  }
}

}  // namespace roundel::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

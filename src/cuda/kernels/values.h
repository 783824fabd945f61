#pragma once

// Elements of every type, rounded as src/kernels/ rounds them on the host.

#include <cstdint>

#include "cuda/kernels/arguments.h"
#ifdef __CUDACC__
#include "cuda/kernels/intrinsics.h"
#endif

namespace roundel::cuda::kernels {

/// With integers, because GPUs before Ampere have no instruction for it.
__device__ inline std::uint16_t float_to_bfloat(float value) {
  const std::uint32_t bits = bits_of(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return is_nan ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// The formats that are known when a kernel is compiled.

struct Float32 {
  using Bits = float;
  __device__ static float widen(float value) { return value; }
  __device__ static float narrow(float value) { return value; }
};

struct Float16 {
  using Bits = std::uint16_t;
  __device__ static float widen(Bits bits) { return half_to_float(bits); }
  __device__ static Bits narrow(float value) { return float_to_half(value); }
};

struct Bfloat16 {
  using Bits = std::uint16_t;
  __device__ static float widen(Bits bits) { return float_of(std::uint32_t{bits} << 16); }
  __device__ static Bits narrow(float value) { return float_to_bfloat(value); }
};

// Those that are known when it runs. An element is the low bits of 64.

__device__ inline std::uint64_t load_element(const char* elements, std::uint64_t index, Type type) {
  const char* address = elements + index * type.bytes;
  if (type.bytes == 1) return at<std::uint8_t>(address);
  if (type.bytes == 2) return at<std::uint16_t>(address);
  return type.bytes == 4 ? at<std::uint32_t>(address) : at<std::uint64_t>(address);
}

__device__ inline void store_element(char* elements, std::uint64_t index, Type type,
                                     std::uint64_t bits) {
  char* address = elements + index * type.bytes;
  if (type.bytes == 1) at<std::uint8_t>(address) = bits;
  if (type.bytes == 2) at<std::uint16_t>(address) = bits;
  if (type.bytes == 4) at<std::uint32_t>(address) = bits;
  if (type.bytes == 8) at<std::uint64_t>(address) = bits;
}

/// Exact for every floating type.
__device__ inline double decode_float(std::uint64_t bits, Type type) {
  if (type.bytes == 8) return double_of(bits);
  if (type.bytes == 4) return float_of(bits);
  return type.kind == Type::Kind::kBfloat ? Bfloat16::widen(bits) : Float16::widen(bits);
}

/// Through float32, unless `type` is float64.
__device__ inline std::uint64_t encode_float(double value, Type type) {
  if (type.bytes == 8) return bits_of(value);
  const auto single = static_cast<float>(value);
  if (type.bytes == 4) return bits_of(single);
  return type.kind == Type::Kind::kBfloat ? Bfloat16::narrow(single) : Float16::narrow(single);
}

/// In float32, unless `type` is float64.
__device__ inline double multiply(double left, double right, Type type) {
  return type.bytes == 8 ? left * right : static_cast<float>(left) * static_cast<float>(right);
}

}  // namespace roundel::cuda::kernels

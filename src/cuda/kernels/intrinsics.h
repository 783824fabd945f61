#pragma once

// All that the kernels use of the GPU, beside their thread's number. The tests run the kernels on
// the host, with definitions of their own for these.

#include <cstdint>

namespace roundel::cuda::kernels {

/// Every access to the GPU's memory goes through this.
template <typename T>
__device__ T& at(const void* address) {
  return *static_cast<T*>(const_cast<void*>(address));
}

__device__ inline float half_to_float(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline std::uint16_t float_to_half(float value) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline float float_of(std::uint32_t bits) { return __uint_as_float(bits); }
__device__ inline double double_of(std::uint64_t bits) { return __longlong_as_double(bits); }
__device__ inline std::uint32_t bits_of(float value) { return __float_as_uint(value); }
__device__ inline std::uint64_t bits_of(double value) { return __double_as_longlong(value); }
__device__ inline std::uint32_t lowest_bit(std::uint32_t bits) { return __ffs(bits) - 1; }
__device__ inline std::uint32_t count_bits(std::uint32_t bits) { return __popc(bits); }

}  // namespace roundel::cuda::kernels

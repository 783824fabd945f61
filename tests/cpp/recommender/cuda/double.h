#pragma once

// What the recommender needs of a GPU beyond the double of the driver: its kernels, and cuBLASLt.
//
// GPU_DOUBLE_FAULT breaks one thing: `driver`, `sort`, `relu` or `beta`. Under GPU_DOUBLE_REPORT a
// process says at its end how it has used the driver. NVIDIA_TF32_OVERRIDE=0 works as it really
// does.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "transport/device/double/controls.h"

namespace gpu_double {

[[noreturn]] inline void refuse(const char* what) {
  std::fprintf(stderr, "The recommender misused its GPU: %s\n", what);
  std::abort();
}

inline bool has_fault(std::string_view name) {
  return gpu_double_variable("GPU_DOUBLE_FAULT") == name;
}

template <typename T>
T* reach(T* address, std::size_t alignment) {
  const auto bits = std::bit_cast<std::uintptr_t>(address);
  if ((bits & kGpuAddressBit) == 0) refuse("an address is not a GPU's");
  if (bits % alignment != 0) refuse("an address is misaligned");
  return std::bit_cast<T*>(bits ^ kGpuAddressBit);
}

}  // namespace gpu_double

#pragma once

// Roundel's CUDA kernels, compiled for the host from their own source.

#include <cstddef>
#include <string_view>

namespace gpu_double {

struct Kernel {
  std::string_view name;
  std::size_t argument_bytes;
  /// One thread after another, the last first, since a GPU promises no order.
  void (*run)(const void* argument, unsigned blocks, unsigned threads);
};

/// Null unless the PTX has it too, with an argument of the same size.
const Kernel* find_kernel(std::string_view ptx, std::string_view name);

}  // namespace gpu_double

#pragma once

// Roundel's kernels, whose source is in kernels/. The library holds their PTX, which the driver
// compiles.

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/arguments.h"
#include "roundel/cuda.h"

namespace roundel::cuda {

enum class Kernel : std::uint8_t {
  // These take kernels::Parts.
  kCopy,
  kReduce,
  kSumFloat32,
  kSumFloat16,
  kSumBfloat16,
  kSumAsFloat16,
  kSumAsBfloat16,
  // This takes a kernels::Conversion.
  kConvert,
  // These take a kernels::Sketch.
  kSketchColumns,
  kSketchBlocks,
};

kernels::Type kernel_type(DType dtype);

/// Has the driver compile the kernels for a GPU, once. That may wait for the GPU to be idle.
void load_kernels(int device);

/// Queues `blocks` blocks of kernels::kThreadsPerBlock threads.
void launch(CudaStream stream, Kernel kernel, std::size_t blocks, const void* argument);

}  // namespace roundel::cuda

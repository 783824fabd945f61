#pragma once

// The one kind of GPU kernel that Roundel has, for compression and scale factors. It is PTX, which
// the driver compiles, so that building Roundel needs no CUDA toolkit.

#include <cstddef>
#include <string>

#include "roundel/cuda.h"

namespace roundel::cuda {

/// The module, with a kernel for each pair of floating types.
std::string converter_source();

/// Has the driver compile the kernels for a GPU, once. That may wait for the GPU to be idle.
void load_converter(int device);

/// Queues destination = scale * source, which may be the same memory if the types are equal. As on
/// the host, it computes in float32 unless both are float64, and rounds to nearest even.
void convert(CudaStream stream, DType from, const void* source, DType to, void* destination,
             std::size_t count, double scale);

}  // namespace roundel::cuda

#pragma once

// Tensors on NVIDIA GPUs. The driver and NCCL are opened when first needed, and neither is linked.

#include <cstdint>
#include <memory>

#include "roundel/dtype.h"
#include "roundel/export.h"
#include "roundel/tensor.h"

namespace roundel {

/// A stream of a GPU's primary context, which is the one that the CUDA runtime uses.
struct CudaStream {
  int device = 0;
  /// A `cudaStream_t`, but not `cudaStreamPerThread`. Null is the default stream.
  void* handle = nullptr;
};

/// Row-major memory on a GPU. It is valid, and is freed, in the order of `stream`.
struct CudaTensor {
  std::shared_ptr<void> data;
  DType dtype = DType::kFloat32;
  Shape shape{};
  CudaStream stream{};
};

/// Queues, on the tensor's stream, a copy of it to other memory of the same GPU.
ROUNDEL_API void copy_on_gpu(const CudaTensor& source, void* destination);

/// Whether the CUDA driver is installed. Asking does not initialise it.
ROUNDEL_API bool cuda_available();
/// Such as 22703 for 2.27.3, or 0 if there is no NCCL that Roundel can use.
ROUNDEL_API int nccl_version();
/// How often this process has handed work to NCCL. Staging does not count.
ROUNDEL_API std::uint64_t nccl_launches();

}  // namespace roundel

#pragma once

// Tensors on NVIDIA GPUs. The driver and NCCL are opened when first needed, and neither is linked.

#include <cstddef>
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
/// How often this process has handed work to NCCL, or to CUDA IPC. Staging does not count.
ROUNDEL_API std::uint64_t nccl_launches();
ROUNDEL_API std::uint64_t ipc_launches();

// For framework adapters, which link no driver either. All throw Error.

/// Of a `cudaStream_t` other than the default one.
ROUNDEL_API int gpu_of_stream(void* handle);
ROUNDEL_API int gpu_of_memory(const void* address);
/// Queues the writing of zeros.
ROUNDEL_API void zero_on_gpu(CudaStream stream, void* destination, std::size_t bytes);
/// Waits for the stream, and then for the copy.
ROUNDEL_API void copy_from_gpu(CudaStream stream, const void* source, void* host,
                               std::size_t bytes);
/// Waits for all that this process has queued on the GPU so far.
ROUNDEL_API void synchronize_gpu(int device);

}  // namespace roundel

// What roundel/cuda.h offers to those who link no driver themselves.

#include "cuda/gpu.h"
#include "roundel/cuda.h"

namespace roundel {

bool cuda_available() {
  try {
    cuda::api();
    return true;
  } catch (const Error&) {
    return false;
  }
}

void copy_on_gpu(const CudaTensor& source, void* destination) {
  if (!source.data) return;
  const cuda::OnGpu scope(source.stream.device);
  cuda::api().cuMemcpyDtoDAsync_v2(destination, source.data.get(),
                                   element_count(source.shape) * size_of(source.dtype),
                                   cuda::handle_of(source.stream));
}

void zero_on_gpu(CudaStream stream, void* destination, std::size_t bytes) {
  if (bytes > 0) cuda::fill(stream, static_cast<std::byte*>(destination), bytes, 1, 0);
}

void copy_from_gpu(CudaStream stream, const void* source, void* host, std::size_t bytes) {
  cuda::download(stream, source, host, bytes);
}

void synchronize_gpu(int device) {
  const cuda::OnGpu scope(device);
  cuda::api().cuCtxSynchronize();
}

int gpu_of_memory(const void* address) {
  int device = 0;
  cuda::api().cuPointerGetAttribute(&device, cuda::kOrdinalOfPointer, address);
  return device;
}

int gpu_of_stream(void* handle) {
  const cuda::Api& driver = cuda::api();
  cuda::ContextHandle context = nullptr;
  driver.cuStreamGetCtx(static_cast<cuda::StreamHandle>(handle), &context);
  driver.cuCtxPushCurrent_v2(context);
  int wanted = 0;
  const int result = driver.cuCtxGetDevice.unchecked(&wanted);
  driver.cuCtxPopCurrent_v2(&context);
  cuda::Api::check("cuCtxGetDevice", result);
  // That is a handle, which need not be the GPU's number.
  for (int device = 0;; ++device) {
    int found = 0;
    driver.cuDeviceGet(&found, device);
    if (found == wanted) return device;
  }
}

}  // namespace roundel

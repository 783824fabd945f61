#include "cuda/launch.h"

#include <array>
#include <map>
#include <mutex>

#include "cuda/gpu.h"

namespace roundel::cuda {
namespace {

constexpr const char* kTransferPtx =
#include "transfer_ptx.inc"
    ;
constexpr const char* kSketchPtx =
#include "sketch_ptx.inc"
    ;

/// By Kernel.
constexpr std::array kNames{"roundel_copy",
                            "roundel_reduce",
                            "roundel_sum_float32",
                            "roundel_sum_float16",
                            "roundel_sum_bfloat16",
                            "roundel_sum_as_float16",
                            "roundel_sum_as_bfloat16",
                            "roundel_convert",
                            "roundel_sketch_columns",
                            "roundel_sketch_blocks"};

using Kernels = std::array<KernelHandle, kNames.size()>;

const Kernels& kernels_of(int device) {
  static std::mutex mutex;
  static auto* const kLoaded = new std::map<int, Kernels>;
  const std::scoped_lock lock(mutex);
  if (const auto found = kLoaded->find(device); found != kLoaded->end()) return found->second;

  const OnGpu scope(device);
  ModuleHandle transfer = nullptr;
  ModuleHandle sketch = nullptr;
  api().cuModuleLoadData(&transfer, kTransferPtx);
  api().cuModuleLoadData(&sketch, kSketchPtx);
  Kernels kernels;
  for (std::size_t index = 0; index < kernels.size(); ++index) {
    const bool sketches = static_cast<Kernel>(index) >= Kernel::kSketchColumns;
    api().cuModuleGetFunction(&kernels[index], sketches ? sketch : transfer, kNames[index]);
  }
  return kLoaded->emplace(device, kernels).first->second;
}

}  // namespace

kernels::Type kernel_type(DType dtype) {
  using Kind = kernels::Type::Kind;
  Kind kind = is_floating(dtype) ? Kind::kFloat : Kind::kUnsigned;
  if (dtype == DType::kBfloat16) kind = Kind::kBfloat;
  for (const DType is_signed : {DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64}) {
    if (dtype == is_signed) kind = Kind::kSigned;
  }
  return {kind, static_cast<std::uint8_t>(size_of(dtype))};
}

void load_kernels(int device) { kernels_of(device); }

void launch(CudaStream stream, Kernel kernel, std::size_t blocks, const void* argument) {
  KernelHandle handle = kernels_of(stream.device)[static_cast<std::size_t>(kernel)];
  std::array arguments{const_cast<void*>(argument)};
  const OnGpu scope(stream.device);
  api().cuLaunchKernel(handle, static_cast<unsigned>(blocks), 1, 1, kernels::kThreadsPerBlock, 1, 1,
                       0, handle_of(stream), arguments.data(), nullptr);
}

}  // namespace roundel::cuda

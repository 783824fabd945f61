#include "recommender/cuda/device.h"

#include <array>
#include <chrono>
#include <utility>

#include <fmt/core.h>

#include "core/environment.h"

namespace roundel::recommender::gpu {
namespace {

using cuda::api;

/// Ampere, which brought TF32 and bfloat16.
constexpr int kFirstWithTensorTypes = 8;

bool is_set(const char* variable) {
  return Environment::of_this_process().get(variable).has_value();
}

int choose_gpu(int local_rank) {
  if (!cuda_available() && !is_set("ROUNDEL_CUDA_LIBRARY")) {
    throw Error("there is no NVIDIA driver");
  }
  int count = 0;
  if (const int result = api().cuInit.unchecked(0); result != cuda::kNoDevice) {
    cuda::Api::check("cuInit", result);
    api().cuDeviceGetCount(&count);
  }
  if (count == 0) {
    throw Error(
        fmt::format("NVIDIA's driver shows no GPU{}",
                    Environment::of_this_process().variables().contains("CUDA_VISIBLE_DEVICES")
                        ? " under this CUDA_VISIBLE_DEVICES"
                        : ""));
  }
  return local_rank % count;
}

const kernels::Module& load_module() {
  constexpr const char* kVariable = "ROUNDEL_RECOMMENDER_KERNELS";
  const kernels::Module* module = nullptr;
  try {
    module = static_cast<const kernels::Module*>(
        VendorLibrary("libroundel_recommender_cuda.so", kVariable).find(kernels::kModuleSymbol));
  } catch (const Error&) {
    if (is_set(kVariable)) throw;
    throw Error("this Roundel has no kernels for GPUs; install it again where nvcc is on the PATH");
  }
  if (module->version != kernels::kVersion) {
    throw Error("the kernels for GPUs are from another version of Roundel");
  }
  return *module;
}

VendorLibrary open_cublas(int version) {
  try {
    return {fmt::format("libcublasLt.so.{}", version).c_str(), "ROUNDEL_CUBLAS_LIBRARY"};
  } catch (const Error& error) {
    throw Error(fmt::format("the GPU needs cuBLASLt {}, {}: {}", version,
                            version == 13 ? "which Roundel's [cuda] extra installs"
                                          : "from the toolkit that built Roundel",
                            error.what()));
  }
}

}  // namespace

Device::Device(int local_rank)
    : number_(choose_gpu(local_rank)),
      module_(load_module()),
      context_(number_),
      stream_(number_, cuda::Stream::Priority::kNormal),
      copy_stream_(number_, cuda::Stream::Priority::kNormal),
      blas_(open_cublas(module_.cuda_version), stream(), has_bfloat16()) {
  // The first call of the module, which fails if the driver or the GPU is too old for it.
  if (std::size_t bytes = 0; const char* failure = module_.measure_sort(1, &bytes)) {
    throw Error(fmt::format("{} and its driver cannot run kernels for CUDA {}: {}", name(),
                            module_.cuda_version, failure));
  }
}

std::string Device::name() const {
  std::array<char, 256> text{};
  api().cuDeviceGetName(text.data(), text.size() - 1, cuda::handle_of_device(number_));
  return fmt::format("GPU {} ({})", number_, text.data());
}

std::string Device::identity() const {
  const cuda::Uuid uuid = cuda::uuid_of(number_);
  return {uuid.begin(), uuid.end()};
}

bool Device::has_bfloat16() const {
  int major = 0;
  api().cuDeviceGetAttribute(&major, cuda::kComputeCapability, cuda::handle_of_device(number_));
  return major >= kFirstWithTensorTypes;
}

std::size_t Device::free_bytes() {
  std::size_t available = 0;
  std::size_t total = 0;
  api().cuMemGetInfo_v2(&available, &total);
  return available;
}

std::size_t Device::sort_scratch_bytes(std::size_t count) const {
  std::size_t bytes = 0;
  if (const char* failure = module_.measure_sort(count, &bytes)) {
    throw Error(fmt::format("{} cannot sort {} ids: {}", name(), count, failure));
  }
  return bytes;
}

void Device::launch(const kernels::Launch& launch) const {
  if (const char* failure = module_.launch(stream().handle, launch)) {
    throw Error(fmt::format("a kernel failed on {}: {}", name(), failure));
  }
}

Pending Device::start(const Group& group, Request request) const {
  request.cuda = stream();
  for (Operand& operand : request.operands) operand.memory = roundel::Memory::kCuda;
  // Until all of it is queued. A kernel's first launch may wait for the whole GPU, and must not do
  // so while half of a collective waits there for the other half.
  constexpr std::chrono::hours kPatience{1};
  Pending pending = group.attempt(std::move(request), kPatience);
  while (!pending.wait_for(kPatience)) continue;
  return pending;
}

void Device::wait() const {
  for (const CudaStream each : {copy_stream(), stream()}) cuda::Event(each).wait();
}

}  // namespace roundel::recommender::gpu

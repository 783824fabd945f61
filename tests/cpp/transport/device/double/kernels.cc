#include "transport/device/double/kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

#include "support/reference.h"
#include "transport/device/double/streams.h"

// What CUDA C++ and cuda/kernels/intrinsics.h give the kernels on a GPU.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define __device__
#define __global__
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace roundel::cuda::kernels {
namespace {

struct Index {
  std::uint32_t x;
};
thread_local Index blockIdx;
thread_local Index threadIdx;

template <typename T>
T& at(const void* address) {
  std::byte* memory = gpu_double::on_host(address);
  if (reinterpret_cast<std::uintptr_t>(memory) % alignof(T) != 0) {
    gpu_double::misuse("a kernel's access is misaligned");
  }
  return *reinterpret_cast<T*>(memory);
}

float half_to_float(std::uint16_t bits) {
  return static_cast<float>(test::decode(DType::kFloat16, &bits, 1)[0]);
}

std::uint16_t float_to_half(float value) {
  std::uint16_t bits = 0;
  const auto bytes = test::encode(DType::kFloat16, {test::represent(DType::kFloat16, value)});
  std::memcpy(&bits, bytes.data(), sizeof(bits));
  return bits;
}

float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }
double double_of(std::uint64_t bits) { return std::bit_cast<double>(bits); }
std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
std::uint64_t bits_of(double value) { return std::bit_cast<std::uint64_t>(value); }
std::uint32_t lowest_bit(std::uint32_t bits) { return std::countr_zero(bits); }
std::uint32_t count_bits(std::uint32_t bits) { return std::popcount(bits); }

}  // namespace
}  // namespace roundel::cuda::kernels

#include "cuda/kernels/sketch.cu"
#include "cuda/kernels/transfer.cu"

namespace gpu_double {
namespace {

using namespace roundel::cuda::kernels;

template <typename Argument, void (*kFunction)(Argument)>
constexpr Kernel kernel(std::string_view name) {
  const auto run = [](const void* bytes, unsigned blocks, unsigned threads) {
    Argument argument;
    std::memcpy(&argument, bytes, sizeof(argument));
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
      for (threadIdx.x = threads; threadIdx.x-- > 0;) kFunction(argument);
    }
  };
  return {name, sizeof(Argument), run};
}

#define KERNEL(Argument, name) kernel<Argument, name>(#name)
constexpr std::array kKernels{
    KERNEL(Parts, roundel_copy),
    KERNEL(Parts, roundel_reduce),
    KERNEL(Parts, roundel_sum_float32),
    KERNEL(Parts, roundel_sum_float16),
    KERNEL(Parts, roundel_sum_bfloat16),
    KERNEL(Parts, roundel_sum_as_float16),
    KERNEL(Parts, roundel_sum_as_bfloat16),
    KERNEL(Conversion, roundel_convert),
    KERNEL(Sketch, roundel_sketch_columns),
    KERNEL(Sketch, roundel_sketch_blocks),
};

}  // namespace

const Kernel* find_kernel(std::string_view ptx, std::string_view name) {
  const auto* found = std::ranges::find(kKernels, name, &Kernel::name);
  if (found == kKernels.end()) return nullptr;
  const std::string argument =
      " " + std::string(name) + "_param_0[" + std::to_string(found->argument_bytes) + "]";
  return ptx.find(argument) == std::string_view::npos ? nullptr : found;
}

}  // namespace gpu_double

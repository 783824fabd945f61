#include "cuda/converter.h"

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "cuda/gpu.h"

namespace roundel::cuda {
namespace {

constexpr unsigned kThreadsPerBlock = 256;
constexpr std::array kTypes{DType::kFloat16, DType::kBfloat16, DType::kFloat32, DType::kFloat64};

/// One thread for each element.
constexpr std::string_view kKernel = R"(
.visible .entry {name}(.param .u64 source, .param .u64 destination, .param .u64 count,
                       .param .f64 scale) {{
  .reg .pred %past, %nan;
  .reg .b16 %half;
  .reg .b32 %block, %thread, %bits, %odd;
  .reg .b64 %index, %limit, %from, %to;
  .reg .f32 %value, %factor;
  .reg .f64 %wide, %wide_factor;
  mov.u32 %block, %ctaid.x;
  mov.u32 %thread, %tid.x;
  cvt.u64.u32 %index, %thread;
  mad.wide.u32 %index, %block, {threads}, %index;
  ld.param.u64 %limit, [count];
  setp.ge.u64 %past, %index, %limit;
  @%past ret;
  ld.param.u64 %from, [source];
  ld.param.u64 %to, [destination];
  mad.lo.u64 %from, %index, {from_bytes}, %from;
  mad.lo.u64 %to, %index, {to_bytes}, %to;
  ld.param.f64 %wide_factor, [scale];
  cvt.rn.f32.f64 %factor, %wide_factor;{body}
  ret;
}}
)";

std::string_view load_value(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return R"(
  ld.b16 %half, [%from];
  cvt.f32.f16 %value, %half;)";
    case DType::kBfloat16:
      return R"(
  ld.u16 %bits, [%from];
  shl.b32 %bits, %bits, 16;
  mov.b32 %value, %bits;)";
    case DType::kFloat32:
      return R"(
  ld.f32 %value, [%from];)";
    default:
      return R"(
  ld.f64 %wide, [%from];
  cvt.rn.f32.f64 %value, %wide;)";
  }
}

std::string_view store_value(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return R"(
  cvt.rn.f16.f32 %half, %value;
  st.b16 [%to], %half;)";
    case DType::kBfloat16:
      // Rounded with integers, because GPUs before Ampere have no instruction for it.
      return R"(
  mov.b32 %bits, %value;
  shr.u32 %odd, %bits, 16;
  and.b32 %odd, %odd, 1;
  add.u32 %bits, %bits, %odd;
  add.u32 %bits, %bits, 0x7FFF;
  shr.u32 %bits, %bits, 16;
  setp.nan.f32 %nan, %value, %value;
  @%nan mov.u32 %bits, 0x7FC0;
  st.u16 [%to], %bits;)";
    case DType::kFloat32:
      return R"(
  st.f32 [%to], %value;)";
    default:
      return R"(
  cvt.f64.f32 %wide, %value;
  st.f64 [%to], %wide;)";
  }
}

std::string body_of(DType from, DType to) {
  if (from == DType::kFloat64 && to == DType::kFloat64) {
    return R"(
  ld.f64 %wide, [%from];
  mul.rn.f64 %wide, %wide, %wide_factor;
  st.f64 [%to], %wide;)";
  }
  return fmt::format("{}\n  mul.rn.f32 %value, %value, %factor;{}", load_value(from),
                     store_value(to));
}

std::string name_of(DType from, DType to) {
  return fmt::format("roundel_{}_to_{}", to_string(from), to_string(to));
}

using Kernels = std::map<std::pair<DType, DType>, KernelHandle>;

const Kernels& kernels_of(int device) {
  static std::mutex mutex;
  static auto* const kLoaded = new std::map<int, Kernels>;
  const std::scoped_lock lock(mutex);
  if (const auto found = kLoaded->find(device); found != kLoaded->end()) return found->second;

  const OnGpu scope(device);
  ModuleHandle module = nullptr;
  api().cuModuleLoadData(&module, converter_source().c_str());
  Kernels kernels;
  for (const DType from : kTypes) {
    for (const DType to : kTypes) {
      api().cuModuleGetFunction(&kernels[{from, to}], module, name_of(from, to).c_str());
    }
  }
  return kLoaded->emplace(device, std::move(kernels)).first->second;
}

}  // namespace

std::string converter_source() {
  std::string source = ".version 6.0\n.target sm_50\n.address_size 64\n";
  for (const DType from : kTypes) {
    for (const DType to : kTypes) {
      source +=
          fmt::format(kKernel, fmt::arg("name", name_of(from, to)),
                      fmt::arg("threads", kThreadsPerBlock), fmt::arg("from_bytes", size_of(from)),
                      fmt::arg("to_bytes", size_of(to)), fmt::arg("body", body_of(from, to)));
    }
  }
  return source;
}

void load_converter(int device) { kernels_of(device); }

void convert(CudaStream stream, DType from, const void* source, DType to, void* destination,
             std::size_t count, double scale) {
  KernelHandle kernel = kernels_of(stream.device).at({from, to});
  const auto blocks = static_cast<unsigned>((count + kThreadsPerBlock - 1) / kThreadsPerBlock);
  std::array<void*, 4> arguments{static_cast<void*>(&source), static_cast<void*>(&destination),
                                 &count, &scale};
  const OnGpu scope(stream.device);
  api().cuLaunchKernel(kernel, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0, handle_of(stream),
                       arguments.data(), nullptr);
}

}  // namespace roundel::cuda

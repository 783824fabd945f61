#pragma once

// The part of the CUDA driver's interface that Roundel uses. A test compares it with cuda.h.
// Device addresses, which are 64-bit integers there, are pointers here.

#include <array>
#include <cstddef>

#include "cuda/vendor_library.h"

namespace roundel::cuda {

using ContextHandle = struct OpaqueContext*;
using EventHandle = struct OpaqueEvent*;
using KernelHandle = struct OpaqueKernel*;
using ModuleHandle = struct OpaqueModule*;
using PoolHandle = struct OpaquePool*;
using StreamHandle = struct OpaqueStream*;
using IpcHandle = std::array<char, 64>;
using Uuid = std::array<char, 16>;

/// For a pool of a GPU's own memory.
struct PoolSettings {
  int type = 1;
  int handle_types = 0;
  int location_type = 1;
  int device = 0;
  std::array<std::size_t, 9> unused{};
};

inline constexpr int kSuccess = 0;
inline constexpr int kOutOfMemory = 2;
inline constexpr int kNoDevice = 100;
inline constexpr int kNotReady = 600;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kEnablePeerAccess = 1;
inline constexpr unsigned kMapToDevice = 2;
inline constexpr unsigned kWaitUntilAtLeast = 0;
inline constexpr int kComputeCapability = 75;
inline constexpr int kOrdinalOfPointer = 9;
inline constexpr int kReleaseThreshold = 4;
inline constexpr int kNotCapturing = 0;
inline constexpr int kCaptureModeRelaxed = 2;

// clang-format off
#define ROUNDEL_CUDA_FUNCTIONS(X)                                                                \
  X(cuCtxGetDevice, int*)                                                                        \
  X(cuCtxPopCurrent_v2, ContextHandle*)                                                          \
  X(cuCtxPushCurrent_v2, ContextHandle)                                                          \
  X(cuCtxSynchronize)                                                                            \
  X(cuDeviceGet, int*, int)                                                                      \
  X(cuDeviceGetAttribute, int*, int, int)                                                        \
  X(cuDeviceGetCount, int*)                                                                      \
  X(cuDeviceGetName, char*, int, int)                                                            \
  X(cuDeviceGetUuid_v2, Uuid*, int)                                                              \
  X(cuDevicePrimaryCtxRetain, ContextHandle*, int)                                               \
  X(cuEventCreate, EventHandle*, unsigned)                                                       \
  X(cuEventDestroy_v2, EventHandle)                                                              \
  X(cuEventQuery, EventHandle)                                                                   \
  X(cuEventRecord, EventHandle, StreamHandle)                                                    \
  X(cuEventSynchronize, EventHandle)                                                             \
  X(cuGetErrorString, int, const char**)                                                         \
  X(cuInit, unsigned)                                                                            \
  X(cuIpcCloseMemHandle, void*)                                                                  \
  X(cuIpcGetMemHandle, IpcHandle*, void*)                                                        \
  X(cuIpcOpenMemHandle_v2, void**, IpcHandle, unsigned)                                          \
  X(cuLaunchKernel, KernelHandle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,    \
    unsigned, StreamHandle, void**, void**)                                                      \
  X(cuMemAllocFromPoolAsync, void**, std::size_t, PoolHandle, StreamHandle)                      \
  X(cuMemAlloc_v2, void**, std::size_t)                                                          \
  X(cuMemFreeAsync, void*, StreamHandle)                                                         \
  X(cuMemFreeHost, void*)                                                                        \
  X(cuMemFree_v2, void*)                                                                         \
  X(cuMemGetInfo_v2, std::size_t*, std::size_t*)                                                 \
  X(cuMemHostAlloc, void**, std::size_t, unsigned)                                               \
  X(cuMemHostGetDevicePointer_v2, void**, void*, unsigned)                                       \
  X(cuMemHostRegister_v2, void*, std::size_t, unsigned)                                          \
  X(cuMemHostUnregister, void*)                                                                  \
  X(cuMemPoolCreate, PoolHandle*, const PoolSettings*)                                           \
  X(cuMemPoolSetAttribute, PoolHandle, int, void*)                                               \
  X(cuMemcpyDtoDAsync_v2, void*, const void*, std::size_t, StreamHandle)                         \
  X(cuMemcpyDtoHAsync_v2, void*, const void*, std::size_t, StreamHandle)                         \
  X(cuMemcpyHtoDAsync_v2, void*, const void*, std::size_t, StreamHandle)                         \
  X(cuMemsetD8Async, void*, unsigned char, std::size_t, StreamHandle)                            \
  X(cuModuleGetFunction, KernelHandle*, ModuleHandle, const char*)                               \
  X(cuModuleLoadData, ModuleHandle*, const void*)                                                \
  X(cuPointerGetAttribute, void*, int, const void*)                                              \
  X(cuStreamCreateWithPriority, StreamHandle*, unsigned, int)                                    \
  X(cuStreamDestroy_v2, StreamHandle)                                                            \
  X(cuStreamGetCtx, StreamHandle, ContextHandle*)                                                \
  X(cuStreamIsCapturing, StreamHandle, int*)                                                     \
  X(cuStreamSynchronize, StreamHandle)                                                           \
  X(cuStreamWaitEvent, StreamHandle, EventHandle, unsigned)                                      \
  X(cuStreamWaitValue32_v2, StreamHandle, void*, unsigned, unsigned)                             \
  X(cuStreamWriteValue32_v2, StreamHandle, void*, unsigned, unsigned)                            \
  X(cuThreadExchangeStreamCaptureMode, int*)
// clang-format on

struct Api {
  static void check(const char* function, int result);

  VendorLibrary library{"libcuda.so.1", "ROUNDEL_CUDA_LIBRARY"};
#define ROUNDEL_MEMBER(name, ...) \
  VendorFunction<Api __VA_OPT__(, ) __VA_ARGS__> name{library, #name};
  ROUNDEL_CUDA_FUNCTIONS(ROUNDEL_MEMBER)
#undef ROUNDEL_MEMBER
};

/// Throws Error if there is no driver.
const Api& api();

}  // namespace roundel::cuda

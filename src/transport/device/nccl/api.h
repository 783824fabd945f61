#pragma once

// The part of NCCL's interface that Roundel uses. A test compares it with nccl.h.

#include <array>
#include <cstddef>
#include <string>

#include <climits>

#include "cuda/api.h"
#include "cuda/vendor_library.h"

namespace roundel::nccl {

using cuda::StreamHandle;
using Handle = struct OpaqueCommunicator*;
using UniqueId = std::array<char, 128>;

inline constexpr int kOldestVersion = 21800;
/// Before it, a process with two communicators in the non-blocking mode can crash.
inline constexpr int kOldestVersionForSeveral = 22700;
inline constexpr int kSuccess = 0;
inline constexpr int kInProgress = 7;

// NOLINTBEGIN(performance-enum-size,readability-enum-initial-value): NCCL's sizes and values.
enum class Op : int { kSum, kProduct, kMax, kMin, kAverage };
enum class Type : int {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
};
// NOLINTEND(performance-enum-size,readability-enum-initial-value)

/// The beginning of ncclConfig_t. NCCL reads `size` bytes, and has defaults for the rest.
struct Settings {
  std::size_t size = sizeof(Settings);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
  /// Unset. It is here so that NCCL does not read padding in its place.
  int cluster_size = INT_MIN;
};

// clang-format off
#define ROUNDEL_NCCL_FUNCTIONS(X)                                                                \
  X(ncclAllGather, const void*, void*, std::size_t, Type, Handle, StreamHandle)                  \
  X(ncclAllReduce, const void*, void*, std::size_t, Type, Op, Handle, StreamHandle)              \
  X(ncclBroadcast, const void*, void*, std::size_t, Type, int, Handle, StreamHandle)             \
  X(ncclCommAbort, Handle)                                                                       \
  X(ncclCommFinalize, Handle)                                                                    \
  X(ncclCommGetAsyncError, Handle, int*)                                                         \
  X(ncclCommInitRankConfig, Handle*, int, UniqueId, int, Settings*)                              \
  X(ncclGetUniqueId, UniqueId*)                                                                  \
  X(ncclGetVersion, int*)                                                                        \
  X(ncclGroupEnd)                                                                                \
  X(ncclGroupStart)                                                                              \
  X(ncclRecv, void*, std::size_t, Type, int, Handle, StreamHandle)                               \
  X(ncclReduce, const void*, void*, std::size_t, Type, Op, int, Handle, StreamHandle)            \
  X(ncclReduceScatter, const void*, void*, std::size_t, Type, Op, Handle, StreamHandle)          \
  X(ncclSend, const void*, std::size_t, Type, int, Handle, StreamHandle)
// clang-format on

struct Api {
  Api();
  /// Accepts kInProgress.
  static void check(const char* function, int result);

  VendorLibrary library{"libnccl.so.2", "ROUNDEL_NCCL_LIBRARY"};
#define ROUNDEL_MEMBER(name, ...) \
  VendorFunction<Api __VA_OPT__(, ) __VA_ARGS__> name{library, #name};
  ROUNDEL_NCCL_FUNCTIONS(ROUNDEL_MEMBER)
#undef ROUNDEL_MEMBER
  const char* (*error_string)(int) =
      reinterpret_cast<decltype(error_string)>(library.find("ncclGetErrorString"));
  const char* (*last_error)(Handle) =
      reinterpret_cast<decltype(last_error)>(library.find("ncclGetLastError"));
  int version = 0;
};

/// Throws Error if there is no NCCL, or it is too old.
const Api& api();

/// Such as "2.27.3".
std::string name_version(int version);

}  // namespace roundel::nccl

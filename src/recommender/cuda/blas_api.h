#pragma once

// The part of cuBLASLt's interface that the trainer uses. A test compares it with cublasLt.h.

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/api.h"

namespace roundel::recommender::lt {

using Handle = struct OpaqueHandle*;
using Operation = struct OpaqueOperation*;
using Layout = struct OpaqueLayout*;
using Preference = struct OpaquePreference*;
using Algorithm = std::array<std::uint64_t, 8>;

struct Heuristic {
  Algorithm algorithm{};
  std::size_t workspace_bytes = 0;
  int status = 0;
  std::array<int, 5> unused{};
};

inline constexpr int kFloat32 = 0;
inline constexpr int kBfloat16 = 14;
inline constexpr int kComputeFloat32 = 68;
inline constexpr int kComputeTf32 = 77;
inline constexpr std::int32_t kTransposed = 1;
inline constexpr std::uint32_t kBias = 4;
inline constexpr std::uint32_t kBiasAndRelu = 6;
inline constexpr std::uint32_t kReduceInComputeType = 2;

// Attributes, each with the type of its value.
inline constexpr int kTransposeA = 3;    // int32_t
inline constexpr int kTransposeB = 4;    // int32_t
inline constexpr int kEpilogue = 7;      // uint32_t
inline constexpr int kBiasPointer = 8;   // const void*
inline constexpr int kBatchCount = 5;    // int32_t
inline constexpr int kBatchStride = 6;   // int64_t
inline constexpr int kMaxWorkspace = 1;  // uint64_t
inline constexpr int kReductions = 3;    // uint32_t
/// Of A, B, C and D.
inline constexpr std::array kAlignments{5, 6, 7, 8};  // uint32_t

// clang-format off
#define ROUNDEL_CUBLAS_FUNCTIONS(X)                                                              \
  X(cublasLtCreate, Handle*)                                                                     \
  X(cublasLtDestroy, Handle)                                                                     \
  X(cublasLtMatmul, Handle, Operation, const void*, const void*, Layout, const void*, Layout,    \
    const void*, const void*, Layout, void*, Layout, const Algorithm*, void*, std::size_t,       \
    cuda::StreamHandle)                                                                          \
  X(cublasLtMatmulAlgoGetHeuristic, Handle, Operation, Layout, Layout, Layout, Layout,           \
    Preference, int, Heuristic*, int*)                                                           \
  X(cublasLtMatmulDescCreate, Operation*, int, int)                                              \
  X(cublasLtMatmulDescDestroy, Operation)                                                        \
  X(cublasLtMatmulDescSetAttribute, Operation, int, const void*, std::size_t)                    \
  X(cublasLtMatmulPreferenceCreate, Preference*)                                                 \
  X(cublasLtMatmulPreferenceDestroy, Preference)                                                 \
  X(cublasLtMatmulPreferenceSetAttribute, Preference, int, const void*, std::size_t)             \
  X(cublasLtMatrixLayoutCreate, Layout*, int, std::uint64_t, std::uint64_t, std::int64_t)        \
  X(cublasLtMatrixLayoutDestroy, Layout)                                                         \
  X(cublasLtMatrixLayoutSetAttribute, Layout, int, const void*, std::size_t)
// clang-format on

struct Api {
  static void check(const char* function, int result);

  VendorLibrary library;
#define ROUNDEL_MEMBER(name, ...) VendorFunction<Api, __VA_ARGS__> name{library, #name};
  ROUNDEL_CUBLAS_FUNCTIONS(ROUNDEL_MEMBER)
#undef ROUNDEL_MEMBER
};

}  // namespace roundel::recommender::lt

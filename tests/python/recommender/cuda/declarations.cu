// Compiles only if what the trainer declares of cuBLASLt is what NVIDIA's header does.

#include <cublasLt.h>

#include <cstddef>
#include <type_traits>

#include "recommender/cuda/blas_api.h"

namespace roundel::recommender::lt {

template <typename Theirs>
struct Ours {
  using Type = std::conditional_t<std::is_enum_v<Theirs>, int, Theirs>;
};
template <typename Theirs>
struct Ours<Theirs*> {
  using Type = typename Ours<Theirs>::Type*;
};
#define MAP(theirs, ours) \
  template <>             \
  struct Ours<theirs> {   \
    using Type = ours;    \
  };                      \
  static_assert(sizeof(theirs) == sizeof(ours) && alignof(theirs) == alignof(ours))
MAP(cublasLtHandle_t, Handle);
MAP(cublasLtMatmulDesc_t, Operation);
MAP(cublasLtMatrixLayout_t, Layout);
MAP(cublasLtMatmulPreference_t, Preference);
MAP(const cublasLtMatmulAlgo_t, const Algorithm);
MAP(cublasLtMatmulHeuristicResult_t, Heuristic);
MAP(cudaStream_t, cuda::StreamHandle);

template <typename A, typename... As, typename... Bs>
constexpr bool same(A (*)(As...), int (*)(Bs...)) {
  return std::is_enum_v<A> && (std::is_same_v<typename Ours<As>::Type, Bs> && ...);
}
#define CHECK(name, ...) static_assert(same(&name, (int (*)(__VA_ARGS__)) nullptr), #name);
ROUNDEL_CUBLAS_FUNCTIONS(CHECK)

#define EQUAL(ours, theirs) static_assert((long)(ours) == (long)(theirs), #ours)
EQUAL(kFloat32, CUDA_R_32F);
EQUAL(kBfloat16, CUDA_R_16BF);
EQUAL(kComputeFloat32, CUBLAS_COMPUTE_32F);
EQUAL(kComputeTf32, CUBLAS_COMPUTE_32F_FAST_TF32);
EQUAL(kTransposed, CUBLAS_OP_T);
EQUAL(kBias, CUBLASLT_EPILOGUE_BIAS);
EQUAL(kBiasAndRelu, CUBLASLT_EPILOGUE_RELU_BIAS);
EQUAL(kReduceInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
EQUAL(kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA);
EQUAL(kTransposeB, CUBLASLT_MATMUL_DESC_TRANSB);
EQUAL(kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE);
EQUAL(kBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
EQUAL(kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
EQUAL(kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
EQUAL(kMaxWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
EQUAL(kReductions, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
EQUAL(kAlignments[0], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
EQUAL(kAlignments[1], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
EQUAL(kAlignments[2], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES);
EQUAL(kAlignments[3], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);

}  // namespace roundel::recommender::lt

// cuBLASLt's matrices are column-major, so it sees the transpose of each of ours, and is asked for
// result^T = right^T left^T. Its A is our right factor, and its B our left.

#include "recommender/cuda/blas.h"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "cuda/gpu.h"

namespace roundel::recommender {

void lt::Api::check(const char* function, int result) {
  if (result != 0) throw Error(fmt::format("{} failed with status {}", function, result));
}

namespace gpu {
namespace {

/// What NVIDIA recommends for Hopper, which needs the most.
constexpr std::uint64_t kWorkspaceBytes = std::uint64_t{32} << 20;
constexpr std::uint32_t kAlignment = 16;
/// Some algorithms put the batch on an axis of the grid that ends at 65,535.
constexpr std::size_t kLargestBatch = 32768;

template <typename Opaque, typename... Arguments>
std::shared_ptr<Opaque> create(const VendorFunction<lt::Api, Opaque*>& destroy, const auto& make,
                               Arguments... arguments) {
  Opaque* made = nullptr;
  make(&made, arguments...);
  return {made, [destroy](Opaque* used) { destroy.unchecked(used); }};
}

template <typename Value>
void set(const auto& setter, const auto& object, int attribute, Value value) {
  setter(object.get(), attribute, static_cast<const void*>(&value), sizeof(Value));
}

void* member_of(const Product::Operand& operand, std::size_t index) {
  return operand.matrix.from_column(index * operand.step).data;
}

}  // namespace

Blas::Blas(VendorLibrary library, CudaStream stream, bool has_tf32)
    : api_{std::move(library)},
      stream_(stream),
      has_tf32_(has_tf32),
      workspace_(cuda::allocate(kWorkspaceBytes, stream, stream)),
      handle_(create(api_.cublasLtDestroy, api_.cublasLtCreate)),
      preference_(
          create(api_.cublasLtMatmulPreferenceDestroy, api_.cublasLtMatmulPreferenceCreate)) {
  const auto& prefer = api_.cublasLtMatmulPreferenceSetAttribute;
  set(prefer, preference_, lt::kMaxWorkspace, kWorkspaceBytes);
  // The other ways to split a long sum round its parts to the result's element.
  set(prefer, preference_, lt::kReductions, lt::kReduceInComputeType);
  for (const int alignment : lt::kAlignments) set(prefer, preference_, alignment, kAlignment);
}

std::shared_ptr<lt::OpaqueLayout> Blas::describe(const Product::Operand& operand, std::size_t rows,
                                                 std::size_t columns, std::size_t batch) const {
  if (operand.transposed) std::swap(rows, columns);
  const int type = operand.matrix.element == Element::kFloat32 ? lt::kFloat32 : lt::kBfloat16;
  auto layout = create(api_.cublasLtMatrixLayoutDestroy, api_.cublasLtMatrixLayoutCreate, type,
                       columns, rows, static_cast<std::int64_t>(operand.matrix.stride));
  if (batch > 1) {
    const auto& setter = api_.cublasLtMatrixLayoutSetAttribute;
    set(setter, layout, lt::kBatchCount, static_cast<std::int32_t>(batch));
    set(setter, layout, lt::kBatchStride, static_cast<std::int64_t>(operand.step));
  }
  return layout;
}

Blas::Plan Blas::make_plan(const Product& product) const {
  const bool rounds = has_tf32_ && product.left.matrix.element == Element::kFloat32;
  Plan plan{.operation = create(api_.cublasLtMatmulDescDestroy, api_.cublasLtMatmulDescCreate,
                                rounds ? lt::kComputeTf32 : lt::kComputeFloat32, lt::kFloat32),
            .left = describe(product.left, product.rows, product.terms, product.batch),
            .right = describe(product.right, product.terms, product.columns, product.batch),
            .result = describe(product.result, product.rows, product.columns, product.batch),
            .choice = {}};
  const auto& setter = api_.cublasLtMatmulDescSetAttribute;
  if (product.right.transposed) set(setter, plan.operation, lt::kTransposeA, lt::kTransposed);
  if (product.left.transposed) set(setter, plan.operation, lt::kTransposeB, lt::kTransposed);
  if (product.bias != nullptr) {
    set(setter, plan.operation, lt::kEpilogue, product.relu ? lt::kBiasAndRelu : lt::kBias);
    set(setter, plan.operation, lt::kBiasPointer, product.bias);
  }
  int found = 0;
  const int status = api_.cublasLtMatmulAlgoGetHeuristic.unchecked(
      handle_.get(), plan.operation.get(), plan.right.get(), plan.left.get(), plan.result.get(),
      plan.result.get(), preference_.get(), 1, &plan.choice, &found);
  if (status == 0 && found > 0) return plan;
  throw Error(
      fmt::format("cuBLASLt has no way (status {}) to multiply {} x {} by {} x {} values; --cpu "
                  "does without it",
                  status, product.rows, product.terms, product.terms, product.columns));
}

const Blas::Plan& Blas::plan_for(const Product& product) {
  // The bias' address is part of a plan, since its alignment decides the algorithm.
  Shape shape{product.rows,           product.columns,
              product.terms,          product.batch,
              product.relu ? 1U : 0U, reinterpret_cast<std::uintptr_t>(product.bias)};
  auto* next = shape.begin() + 6;
  for (const Product::Operand& operand : {product.left, product.right, product.result}) {
    *next++ = operand.matrix.stride;
    *next++ = operand.step;
    *next++ = size_of(operand.matrix.element) + (operand.transposed ? 1 : 0);
  }
  const auto known = plans_.find(shape);
  return (known != plans_.end() ? known : plans_.emplace(shape, make_plan(product)).first)->second;
}

void Blas::multiply(const Product& product) {
  const float one = 1;
  const float kept = product.accumulate ? 1 : 0;
  Product part = product;
  for (std::size_t first = 0; first < product.batch; first += kLargestBatch) {
    part.batch = std::min(kLargestBatch, product.batch - first);
    const Plan& plan = plan_for(part);
    void* result = member_of(product.result, first);
    api_.cublasLtMatmul(handle_.get(), plan.operation.get(), &one, member_of(product.right, first),
                        plan.right.get(), member_of(product.left, first), plan.left.get(), &kept,
                        result, plan.result.get(), result, plan.result.get(),
                        &plan.choice.algorithm, workspace_.get(), kWorkspaceBytes,
                        cuda::handle_of(stream_));
  }
}

}  // namespace gpu
}  // namespace roundel::recommender

#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <memory>

#include "recommender/cuda/blas_api.h"
#include "recommender/cuda/kernels/arguments.h"
#include "roundel/cuda.h"

namespace roundel::recommender::gpu {

using kernels::Element;
using kernels::Matrix;

/// result = left right, where `result` is [rows, columns]. Every matrix and row starts on a
/// multiple of 16 bytes. The factors have one element, and the result has that or float32.
struct Product {
  struct Operand {
    Matrix matrix;
    /// For a factor: what is stored is its transpose.
    bool transposed = false;
    /// The elements from one of a batch to the next.
    std::size_t step = 0;
  };

  Operand left;
  Operand right;
  Operand result;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t terms = 0;
  std::size_t batch = 1;
  /// Adds what the result holds.
  bool accumulate = false;
  /// A row of the result's element, if the factors have that too.
  const void* bias = nullptr;
  /// Only with a bias.
  bool relu = false;
};

/// Matrix products by cuBLASLt, on one stream, in the GPU's context. Float32 factors are rounded to
/// TF32, and all sums are float32. A shape always gets the same algorithm, and so the same bits.
class Blas {
 public:
  /// Throws Error.
  Blas(VendorLibrary library, CudaStream stream, bool has_tf32);

  void multiply(const Product& product);

 private:
  /// All of a product but its addresses.
  using Shape = std::array<std::size_t, 15>;
  struct Plan {
    std::shared_ptr<lt::OpaqueOperation> operation;
    std::shared_ptr<lt::OpaqueLayout> left;
    std::shared_ptr<lt::OpaqueLayout> right;
    std::shared_ptr<lt::OpaqueLayout> result;
    lt::Heuristic choice;
  };

  [[nodiscard]] std::shared_ptr<lt::OpaqueLayout> describe(const Product::Operand& operand,
                                                           std::size_t rows, std::size_t columns,
                                                           std::size_t batch) const;
  [[nodiscard]] Plan make_plan(const Product& product) const;
  const Plan& plan_for(const Product& product);

  lt::Api api_;
  CudaStream stream_;
  bool has_tf32_;
  std::shared_ptr<void> workspace_;
  std::shared_ptr<lt::OpaqueHandle> handle_;
  std::shared_ptr<lt::OpaquePreference> preference_;
  std::map<Shape, Plan> plans_;
};

}  // namespace roundel::recommender::gpu

#pragma once

#include <cstddef>
#include <memory>

#include "recommender/cpu/epilogue.h"
#include "recommender/model/matrix.h"

namespace roundel::recommender {

/// `prepare` takes a kernel's rows in multiples of this, and whatever remains at the end.
inline constexpr std::size_t kPreparedRows = 64;

/// The largest block of a weight gradient that one call computes.
inline constexpr std::size_t kMaxGradientRows = 528;
inline constexpr std::size_t kMaxGradientColumns = 512;

/// The three matrix products of a dense layer with kernel K. Each thread has its own, and all share
/// the prepared form of K, which is made once for each update and takes `prepared_floats`.
class Multiplier {
 public:
  Multiplier() = default;
  Multiplier(const Multiplier&) = delete;
  Multiplier& operator=(const Multiplier&) = delete;
  virtual ~Multiplier() = default;

  virtual void prepare(const Matrix& kernel, std::size_t first_row, std::size_t rows,
                       float* prepared) = 0;

  /// y = x K.
  virtual void forward(const Matrix& x, const float* prepared, const Matrix& y,
                       const Epilogue& epilogue) = 0;
  /// dx = dy K^T.
  virtual void backward(const Matrix& dy, const float* prepared, const Matrix& dx,
                        const Epilogue& epilogue) = 0;
  /// dk = x^T dy, and the sums of dy's columns in `db` unless that is null.
  virtual void weight_gradient(const Matrix& x, const Matrix& dy, const Matrix& dk, float* db,
                               bool accumulate) = 0;
};

/// Room for K and its transpose, each with whole panels of columns.
constexpr std::size_t prepared_floats(std::size_t rows, std::size_t columns) {
  return rows * round_up(columns, kPreparedRows) + columns * round_up(rows, kPreparedRows);
}

/// Whether the processor multiplies bfloat16 itself, by AVX512-BF16 or AMX.
bool has_bfloat16();

std::unique_ptr<Multiplier> make_float32_multiplier();
std::unique_ptr<Multiplier> make_bfloat16_multiplier(bool emulated);

}  // namespace roundel::recommender

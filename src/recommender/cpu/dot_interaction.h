#pragma once

#include <cstddef>

#include "recommender/model/matrix.h"

namespace roundel::recommender {

/// The dot products of all pairs of one sample's vectors, in the order (1,0), (2,0), (2,1), (3,0),
/// and so on. It is one thread's scratch space, small enough for the first-level cache.
class DotInteraction {
 public:
  DotInteraction(std::size_t count, std::size_t width);

  /// To be filled before either call.
  [[nodiscard]] const Matrix& vectors() const { return vectors_; }

  void forward(float* pairs) const;
  /// Returns the gradient of `vectors()`, laid out alike.
  [[nodiscard]] const Matrix& backward(const float* pair_gradients) const;

 private:
  Buffer memory_;
  Matrix vectors_;
  Matrix transposed_;
  Matrix products_;
  Matrix symmetric_;
  Matrix gradients_;
};

}  // namespace roundel::recommender

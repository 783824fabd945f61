#pragma once

namespace roundel::recommender {

/// What is done to a product while it is still in registers, in this order.
struct Epilogue {
  /// Adds what the output holds.
  bool accumulate = false;
  const float* bias = nullptr;
  bool relu = false;
  /// Laid out as the output. The result is zero wherever this is: the derivative of a ReLU.
  const float* gate = nullptr;
};

}  // namespace roundel::recommender

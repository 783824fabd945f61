#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "recommender/model/loss.h"

namespace roundel::recommender {

/// The area under the ROC curve, from evenly spaced thresholds.
class Auc {
 public:
  explicit Auc(std::size_t thresholds) : counts_(2 * (thresholds - 1)) {}

  void add(std::span<const float> logits, std::span<const float> labels);
  /// Summing these over the ranks gives the whole job's.
  [[nodiscard]] std::span<std::int64_t> counts() { return counts_; }
  /// NaN unless there were both positives and negatives.
  [[nodiscard]] double value() const;

 private:
  /// The negatives and the positives of each bucket.
  std::vector<std::int64_t> counts_;
};

/// Interpolates linearly. `sorted` is not empty.
double quantile(std::span<const double> sorted, double fraction);

}  // namespace roundel::recommender

#include "recommender/model/metrics.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace roundel::recommender {

void Auc::add(std::span<const float> logits, std::span<const float> labels) {
  const std::size_t buckets = counts_.size() / 2;
  for (std::size_t i = 0; i < logits.size(); ++i) {
    const double edge = std::ceil(sigmoid(logits[i]) * static_cast<double>(buckets));
    const std::size_t bucket = edge >= 1 ? static_cast<std::size_t>(edge) - 1 : 0;
    ++counts_[2 * bucket + (labels[i] == 0 ? 0 : 1)];
  }
}

double Auc::value() const {
  double negatives = 0;
  double positives = 0;
  double ordered_pairs = 0;
  for (std::size_t i = 0; i < counts_.size(); i += 2) {
    const auto negative = static_cast<double>(counts_[i]);
    const auto positive = static_cast<double>(counts_[i + 1]);
    ordered_pairs += positive * (negatives + negative / 2);
    negatives += negative;
    positives += positive;
  }
  if (negatives == 0 || positives == 0) return std::numeric_limits<double>::quiet_NaN();
  return ordered_pairs / (positives * negatives);
}

double quantile(std::span<const double> sorted, double fraction) {
  const double position = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)],
                   position - static_cast<double>(below));
}

}  // namespace roundel::recommender

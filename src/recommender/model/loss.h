#pragma once

#include <algorithm>
#include <cmath>

#include "recommender/model/portable.h"

namespace roundel::recommender {

ROUNDEL_KERNEL inline float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

/// Binary cross-entropy, in a form that does not overflow.
ROUNDEL_KERNEL inline float log_loss(float logit, float label) {
  return std::max(logit, 0.0f) - logit * label + std::log1p(std::exp(-std::abs(logit)));
}

}  // namespace roundel::recommender

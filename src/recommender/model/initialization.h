#pragma once

// How a tuned run starts. Small data has too few steps to find its way from NVIDIA's random weights
// before the rows of rare ids have learnt their own labels by heart.

#include "recommender/model/architecture.h"
#include "recommender/model/parameters.h"

namespace roundel::recommender {

/// A row is drawn from within this when it is first trained: enough to tell its columns apart.
inline constexpr float kFirstRowBound = 0.005f;

/// Adjusts random weights so that the model starts as a factorization machine with the logit
/// `log_odds`: the top MLP is nearly linear, and each id has a way to it, alone and in pairs.
void start_nearly_linear(const Parameters& parameters, const Architecture& architecture,
                         float log_odds);

}  // namespace roundel::recommender

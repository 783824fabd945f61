#pragma once

#include "data/feature_spec.h"
#include "embedding/plan.h"
#include "recommender/cpu/model.h"
#include "recommender/model/architecture.h"
#include "recommender/run/console.h"

namespace roundel::recommender {

/// What a tuned run holds besides.
struct TuningMemory {
  /// A copy of the weights and the optimizer's state.
  bool best_state = false;
  /// The samples that are being shuffled, and the validation share.
  std::size_t sample_bytes = 0;
};

/// Prints where each table lies and what memory each rank needs, and stops the job if that is not
/// there. Collective.
void announce_plan(const Group& group, const Architecture& architecture,
                   const embedding::Plan& plan, const data::FeatureSpec& spec,
                   const Model::Options& options, Console& console, const TuningMemory& extra = {});

}  // namespace roundel::recommender

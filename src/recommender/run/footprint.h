#pragma once

#include "data/feature_spec.h"
#include "embedding/plan.h"
#include "recommender/model/architecture.h"
#include "recommender/model/model.h"
#include "recommender/run/backend.h"
#include "recommender/run/console.h"

namespace roundel::recommender {

/// All that decides how much memory a rank needs, but for the plan.
struct Workload {
  const Group& group;
  const Backend& backend;
  const Architecture& architecture;
  const data::FeatureSpec& spec;
  const Model::Options& options;
  /// What the host holds of the data besides its batches.
  std::size_t sample_bytes = 0;
};

/// Tries a GPU out, and offloads the shards for which it has no room. Prints where each table lies
/// and what memory each rank needs, and stops the job if that is not there. Collective.
void settle_plan(const Workload& workload, embedding::Plan& plan, Console& console);

}  // namespace roundel::recommender

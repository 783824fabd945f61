#pragma once

#include "data/feature_spec.h"
#include "embedding/plan.h"
#include "recommender/architecture.h"
#include "recommender/console.h"
#include "recommender/model.h"

namespace roundel::recommender {

/// Prints where each table lies and what memory each rank needs, and stops the job if that is not
/// there. Collective.
void announce_plan(const Group& group, const Architecture& architecture,
                   const embedding::Plan& plan, const data::FeatureSpec& spec,
                   const Model::Options& options, Console& console);

}  // namespace roundel::recommender

#pragma once

#include <memory>
#include <optional>

#include "data/dataset.h"
#include "embedding/plan.h"
#include "recommender/checkpoint/checkpoint.h"
#include "recommender/checkpoint/manifest.h"
#include "recommender/run/console.h"
#include "recommender/run/settings.h"
#include "recommender/run/survey.h"
#include "recommender/run/tuning.h"
#include "roundel/group.h"

namespace roundel::recommender {

/// What a run will build, as the flags, the data set and a checkpoint decide it between them.
struct Blueprint {
  /// Collective. Allocates nothing large.
  Blueprint(const Group& group, Settings flags, Console& console);

  /// The checkpoint to restore, if any, and its manifest.
  std::optional<Checkpoint> checkpoint;
  std::optional<Manifest> restored;
  /// What the run's saves hold of the data's preparation, on rank 0.
  KeptPreparation kept_preparation;

  /// Of this run, as it starts.
  Manifest manifest;
  std::unique_ptr<data::Dataset> dataset;
  embedding::Plan plan;

  /// The flags, with what was chosen for those that the user left alone.
  Settings settings;
  /// Of the train split, if the run trains on real data.
  std::unique_ptr<Survey> survey;
  /// If anything was chosen.
  std::unique_ptr<Tuning> tuning;
  /// Whether the user asked, in preparing the data, that it be taken in order.
  bool keeps_order = false;

 private:
  void design(Console& console);
  void set_position(bool chooses, Console& console);
  void set_optimizer_state(Console& console);
};

embedding::PlanOptions plan_options(const Sharding& sharding);

/// Whether synthetic data takes its shape from a spec file, and not from flags.
bool synthetic_from_spec(const Settings& settings);

}  // namespace roundel::recommender

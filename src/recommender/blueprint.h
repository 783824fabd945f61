#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "data/dataset.h"
#include "embedding/plan.h"
#include "recommender/console.h"
#include "recommender/manifest.h"
#include "recommender/npy.h"
#include "recommender/settings.h"
#include "roundel/group.h"

namespace roundel::recommender {

/// What a run will build, as the flags, the data set and a checkpoint decide it between them.
struct Blueprint {
  /// Collective. Allocates nothing large.
  Blueprint(const Group& group, const Settings& settings, Console& console);

  /// The checkpoint to restore, if any. Its folder and files are known to rank 0 alone.
  std::optional<Manifest> restored;
  std::filesystem::path restored_folder;
  std::vector<NpyReader> restored_files;

  /// Of this run, as it starts.
  Manifest manifest;
  std::unique_ptr<data::Dataset> dataset;
  embedding::Plan plan;
};

/// Whether synthetic data takes its shape from a spec file, and not from flags.
bool synthetic_from_spec(const Settings& settings);

}  // namespace roundel::recommender

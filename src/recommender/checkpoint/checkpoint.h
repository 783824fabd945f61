#pragma once

// Moves a model into a checkpoint and out of one. Arrays are whole, so any number of ranks can load
// them. Only rank 0 touches the files, and paths matter only there.

#include <filesystem>
#include <optional>

#include "data/preparation.h"
#include "recommender/checkpoint/checkpoint_files.h"
#include "recommender/checkpoint/checkpoint_preparation.h"
#include "recommender/checkpoint/manifest.h"
#include "recommender/model/model.h"

namespace roundel::recommender {

/// A checkpoint that is open for a model. What is wrong with it is printed once, with the file's
/// name, and stops every rank.
class Checkpoint {
 public:
  /// Collective. `path` is a directory of saves, or one of them.
  Checkpoint(const Group& group, const std::filesystem::path& path);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  // These are empty or null except on rank 0.
  [[nodiscard]] std::filesystem::path folder() const { return files_ ? files_->folder : ""; }
  [[nodiscard]] CheckpointFiles* files() { return files_ ? &*files_ : nullptr; }
  /// Also null if `manifest().preparation` is empty.
  [[nodiscard]] const data::Preparation* preparation() const {
    return files_ && files_->preparation ? &*files_->preparation : nullptr;
  }

  /// Loads the weights, and the moments that both the checkpoint and the model have. Verifies every
  /// array, and closes the files. Collective, and called once.
  void load(Model& model);

 private:
  std::optional<CheckpointFiles> files_;
  Manifest manifest_;
};

/// Gives every rank what `settle_inputs` recorded on rank 0. Collective.
void share_inputs(const Group& group, Manifest& manifest);

/// Collective. `folder` lies beside the `current` of a CheckpointStore.
void write_checkpoint(const std::filesystem::path& folder, Manifest manifest, Model& model,
                      KeptPreparation& preparation);

/// The size of the arrays.
double checkpoint_bytes(const Manifest& manifest);

}  // namespace roundel::recommender

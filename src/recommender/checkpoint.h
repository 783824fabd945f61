#pragma once

// The contents of one checkpoint. Arrays are whole, so any number of ranks can load them. Only rank
// 0 touches the files, and `folder` matters only there.

#include <filesystem>

#include "recommender/manifest.h"
#include "recommender/model.h"

namespace roundel::recommender {

/// Collective.
void write_checkpoint(const std::filesystem::path& folder, const Manifest& manifest,
                      const Model& model);

/// Throws UsageError unless every array that the manifest implies is there, with its shape and
/// size.
void check_arrays(const std::filesystem::path& folder, const Manifest& manifest);

/// Loads the weights, and the moments that both the checkpoint and the model have. Collective.
void read_checkpoint(const std::filesystem::path& folder, const Manifest& manifest,
                     const Model& model);

}  // namespace roundel::recommender

#pragma once

// The contents of one checkpoint. Arrays are whole, so any number of ranks can load them. Only rank
// 0 touches the files, and `folder` matters only there.

#include <filesystem>
#include <vector>

#include "recommender/manifest.h"
#include "recommender/model.h"
#include "recommender/npy.h"

namespace roundel::recommender {

/// Collective.
void write_checkpoint(const std::filesystem::path& folder, const Manifest& manifest,
                      const Model& model);

/// The size of the arrays.
double checkpoint_bytes(const Manifest& manifest);

/// Opens every array that the manifest implies, so that a newer save cannot take them away. Throws
/// UsageError unless each has its shape and size.
std::vector<NpyReader> open_arrays(const std::filesystem::path& folder, const Manifest& manifest);

/// Loads the weights, and the moments that both the checkpoint and the model have. Collective;
/// `files` is empty except on rank 0.
void read_checkpoint(std::vector<NpyReader> files, const Manifest& manifest, const Model& model);

}  // namespace roundel::recommender

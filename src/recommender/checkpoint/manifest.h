#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "recommender/checkpoint/checked_file.h"
#include "recommender/model/architecture.h"

namespace roundel::recommender {

inline constexpr const char* kManifestName = "checkpoint.json";
/// Version 1 had no checksums and no preparation, and is read too.
inline constexpr int kCheckpointVersion = 2;

/// How far training has come.
struct Position {
  /// Updates so far, over all epochs.
  std::size_t step = 0;
  std::size_t epoch = 0;
  /// The next sample of the train split.
  std::size_t sample = 0;
};

/// The flags that place tables, which a restored run inherits unless it gives its own.
struct Sharding {
  std::string dist_strategy;
  std::int64_t column_slice_threshold = 0;
  std::int64_t row_slice_threshold = 0;
  std::int64_t data_parallel_threshold = 0;
  std::int64_t cpu_offloading_threshold_gb = 0;
};

/// Of a run that watches a validation share. Its checkpoint holds the best state, and the position
/// is that state's.
struct Search {
  /// The validation loss of these weights. Always finite.
  double best_loss = 0;
  /// How far the run had come without finding better ones.
  std::size_t last_step = 0;
  /// How often the run has gone back to its best state, to go on at lower rates.
  std::size_t stage = 0;
};

/// checkpoint.json: all of a checkpoint but its arrays.
struct Manifest {
  Architecture architecture{};
  Sharding sharding{};
  std::int64_t seed = 0;
  Position position{};
  /// Whether Adam's moments are there, and how many updates went into them.
  bool dense_moments = false;
  bool table_moments = false;
  std::size_t adam_steps = 0;
  /// Tells the train split that `position` refers to from other data. Empty if unknown.
  std::string train_data{};
  std::optional<Search> search{};
  /// The model's inputs in order, as the feature spec names them. Empty if unknown.
  std::vector<std::string> numerical_names{};
  std::vector<std::string> categorical_names{};
  /// Whether preparation.yaml and the vocabularies are there.
  bool holds_preparation = false;
  /// Their fingerprint, if they say what the model's inputs are. They do not if an edited feature
  /// spec left out or moved some of their columns.
  std::string preparation{};
  /// Every other file of the checkpoint. Empty unless it has checksums.
  std::vector<FileRecord> files{};
};

/// If it lists files, the second line is the CRC-32C of all later ones. Every later version must
/// keep that line, which tells it from a damaged one.
std::string format_manifest(const Manifest& manifest);
/// Throws UsageError, which names `source`.
Manifest parse_manifest(const std::string& text, const std::string& source);

}  // namespace roundel::recommender

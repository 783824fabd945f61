#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "recommender/architecture.h"

namespace roundel::recommender {

inline constexpr int kCheckpointVersion = 1;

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
  /// The fingerprint of the preparation that the checkpoint holds. Empty if it holds none.
  std::string preparation{};
};

std::string format_manifest(const Manifest& manifest);
/// Throws UsageError, which names `source`.
Manifest parse_manifest(const std::string& text, const std::string& source);

}  // namespace roundel::recommender

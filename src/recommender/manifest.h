#pragma once

#include <cstddef>
#include <cstdint>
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
};

std::string format_manifest(const Manifest& manifest);
/// Throws UsageError, which names `source`.
Manifest parse_manifest(const std::string& text, const std::string& source);

}  // namespace roundel::recommender

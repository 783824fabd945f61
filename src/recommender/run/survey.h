#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace roundel::recommender {

/// NVIDIA's defaults take 8000 batches of 65,536 samples just to warm up. From twice that, they are
/// kept.
inline constexpr std::size_t kLargeData = 1'000'000'000;

/// What a look at the train split shows.
struct Survey {
  /// Of a positive label. Finite even if there is only one kind.
  [[nodiscard]] float log_odds() const;

  std::size_t samples = 0;
  /// Not counted in large data.
  std::size_t positives = 0;
  /// Tells this split from other data with the same features.
  std::string fingerprint{};
};

/// Reads the labels, and a few samples whole. Not for synthetic data. Throws UsageError.
Survey survey_train_split(const data::Dataset& dataset);

/// The tables whose ids number the samples of the train split: hardly any comes twice.
std::vector<std::size_t> find_sample_ids(const data::Dataset& dataset);

}  // namespace roundel::recommender

#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "data/batch.h"
#include "embedding/bags.h"

namespace roundel::recommender {

/// A rank's samples, without their ids.
struct Samples {
  /// [samples, numerical features].
  std::span<const float> numerical;
  std::span<const float> labels;
};

/// What a rank has of one global batch.
struct Input {
  std::size_t global_size = 0;
  Samples samples{};
  /// By feature: for `IdRouter::route` if `data_parallel`, and otherwise for `use`.
  std::vector<embedding::Bags> bags{};
  bool data_parallel = false;

  /// Fills in how many samples each rank has.
  void count_samples(std::span<std::size_t> by_rank) const {
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      by_rank[rank] = data::Share{.index = rank, .count = by_rank.size()}.of(global_size).count;
    }
  }
};

}  // namespace roundel::recommender

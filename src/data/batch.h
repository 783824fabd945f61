#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/arithmetic.h"

namespace roundel::data {

struct SampleRange {
  std::size_t begin = 0;
  std::size_t count = 0;
};

/// One of `count` nearly equal, contiguous parts of a batch. The first parts are the longer ones,
/// and a part may be empty. The default is the whole batch.
struct Share {
  std::size_t index = 0;
  std::size_t count = 1;

  [[nodiscard]] constexpr SampleRange of(std::size_t samples) const {
    const std::size_t begin = share_begin(samples, count, index);
    return {.begin = begin, .count = share_begin(samples, count, index + 1) - begin};
  }
};

/// What one rank reads of each global batch.
struct Selection {
  /// Positions in `FeatureSpec::categorical`, in the order wanted. May be empty.
  std::vector<std::size_t> features{};
  /// Whose ids: every sample's for model-parallel input, the rank's own for data-parallel input.
  Share ids{};
  /// Whose numerical values and labels, if anybody's.
  std::optional<Share> dense = Share{};
};

/// One categorical feature of some samples. Every id is within the feature's cardinality.
struct Bags {
  std::vector<std::int32_t> ids;
  /// Sample i owns ids [offsets[i], offsets[i + 1]). Always filled, and starts at 0.
  std::vector<std::int32_t> offsets;

  /// Makes room for `hotness` ids in each sample, and fills the offsets.
  void resize_evenly(std::size_t samples, std::size_t hotness);
};

/// A rank's part of a global batch. Reading into a used one reuses its memory.
struct Batch {
  std::size_t index = 0;
  /// Samples in the global batch: the batch size, or fewer in the last one.
  std::size_t global_size = 0;

  /// Which samples of the global batch `features` describes.
  SampleRange id_samples;
  /// One for each of `Selection::features`.
  std::vector<Bags> features;

  /// Which samples of the global batch `numerical` and `labels` describe.
  SampleRange dense_samples;
  /// Row-major [samples, numerical features], unpadded.
  std::vector<float> numerical;
  /// 0 or 1.
  std::vector<float> labels;
};

}  // namespace roundel::data

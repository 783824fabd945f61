#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "data/dataset.h"
#include "data/prepare/workspace.h"

namespace roundel::data {

struct TranscribeOptions {
  /// Split binary or TFRecords.
  Format format = Format::kTfRecords;
  /// The size of the batches that `max_batches` and synthetic data are counted in.
  std::size_t batch_size = 65536;
  /// By split.
  std::array<std::optional<std::size_t>, 2> max_batches{};
  /// Samples in a TFRecord.
  std::size_t record_size = 65536;
  /// The source's, which the copy gets too.
  std::optional<Preparation> preparation{};
};

/// Writes a data set in another format. `recipe` need only say where `source` comes from.
void transcribe(const Job& job, Recipe recipe, const Dataset& source,
                const TranscribeOptions& options);

}  // namespace roundel::data

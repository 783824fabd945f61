#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/table/hints.h"

namespace roundel::recommender {

/// The flags of `roundel predict`.
struct ScoringOptions {
  std::filesystem::path model{};
  std::filesystem::path input{};
  std::filesystem::path output{};
  /// The prepared data that trained the model, for a checkpoint that has no vocabularies.
  std::optional<std::filesystem::path> dataset{};

  data::TableFormat format{};
  std::optional<char> decimal{};
  std::vector<std::string> missing{};

  /// Rows of one rank.
  std::size_t batch_size = 1;
  bool cpu = false;
  std::optional<std::int64_t> cpu_offloading_threshold_gb{};
  std::filesystem::path offload_directory{};
};

}  // namespace roundel::recommender

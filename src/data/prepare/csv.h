#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/prepare/job.h"
#include "data/table/hints.h"

namespace roundel::data {

/// Columns are named by their header or their 0-based position. What is unset is detected.
struct CsvOptions {
  std::filesystem::path train{};
  std::filesystem::path test{};
  std::string label{};
  std::optional<std::string> positive{};
  std::vector<std::string> categorical{};
  std::vector<std::string> ignore{};
  /// More marks of a missing value.
  std::vector<std::string> missing{};
  TableFormat format{};
  std::optional<char> decimal{};
  std::uint64_t frequency_threshold = 1;
  /// If set, the training rows are shuffled.
  std::optional<std::uint64_t> shuffle_seed{};
};

void prepare_csv(const Job& job, const CsvOptions& options);

}  // namespace roundel::data

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/preparation.h"
#include "data/prepare/job.h"
#include "data/table/hints.h"

namespace roundel::data {

/// Columns are named by their header or their 0-based position. What is unset is detected.
struct CsvOptions {
  /// With `like`, it may be empty.
  std::filesystem::path train{};
  /// If it is empty, `test_share` of the training file is held out.
  std::filesystem::path test{};
  double test_share = 0.2;
  /// Settles the columns, ids, statistics and classes. The options for those must agree with it.
  std::optional<Preparation> like{};
  std::string label{};
  std::optional<std::string> positive{};
  bool skip_unlabelled = false;
  std::vector<std::string> categorical{};
  std::vector<std::string> numerical{};
  std::vector<std::string> ignore{};
  /// More marks of a missing value.
  std::vector<std::string> missing{};
  TableFormat format{};
  std::optional<char> decimal{};
  std::uint64_t frequency_threshold = 1;
  /// Shuffles the training rows, and draws those that are held out. Without it the order is kept.
  std::optional<std::uint64_t> seed = 0;
};

void prepare_csv(const Job& job, const CsvOptions& options);

}  // namespace roundel::data

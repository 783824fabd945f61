#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "data/preparation.h"
#include "data/prepare/csv.h"
#include "data/table/layout.h"

namespace roundel::data {

/// What the headers and the options settle, before the files are read through.
struct CsvSchema {
  explicit CsvSchema(const CsvOptions& options);

  /// Whole under --like. Otherwise it has the columns' names, and the kinds that are settled.
  Preparation preparation;
  /// By column: whether its kind is settled, and for the user, why it is of that kind.
  std::vector<bool> is_settled;
  std::vector<std::string> reasons;

  /// By file; the training file is first.
  std::vector<TableLayout> layouts;
  /// By file, where it has each column. Only ignored ones may be absent.
  std::vector<std::vector<std::optional<std::size_t>>> positions;

 private:
  void read_training_header(const CsvOptions& options);
  void take_model(const CsvOptions& options, const Preparation& model);
  void add_matching_file(const std::filesystem::path& path, const CsvOptions& options);
};

}  // namespace roundel::data

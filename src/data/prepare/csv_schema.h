#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/prepare/csv.h"
#include "data/table/layout.h"

namespace roundel::data {

/// A column of the training file, and its counterpart in the test file.
struct SchemaColumn {
  enum class Role : std::uint8_t { kUndecided, kLabel, kNumerical, kCategorical, kIgnored };

  /// Distinct from every other.
  std::string name;
  std::size_t index = 0;
  std::optional<std::size_t> test_index{};
  Role role = Role::kUndecided;
  /// For the user: why it is ignored, or what became of it.
  std::string remark{};
};

/// What the headers and the options settle, before the files are read through.
struct CsvSchema {
  explicit CsvSchema(const CsvOptions& options);

  /// By split.
  std::vector<TableLayout> layouts;
  std::vector<SchemaColumn> columns;
};

}  // namespace roundel::data

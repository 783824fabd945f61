#pragma once

// How a table's file is laid out, judged from its first rows.

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/table/hints.h"
#include "data/table/records.h"
#include "os/text_input.h"

namespace roundel::data {

inline constexpr std::size_t kMaxColumns = 10000;

struct TableLayout : Dialect {
  std::filesystem::path path{};
  Encoding encoding{};
  /// Columns from here on were empty in the rows seen.
  std::size_t filled_width = 0;
  /// Empty if the file has none.
  std::vector<std::string> header{};
  /// Rows above the header or the data, which are skipped.
  std::size_t title_rows = 0;
  /// Where the data begins.
  std::size_t first_line = 1;
  /// Whether a space follows the separators, and so is no part of the values.
  bool is_spaced = false;

  /// The column with this name in the header; failing that, with it in another case, or the only
  /// one that differs from it in spaces and punctuation.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  /// A line for the user.
  [[nodiscard]] std::string describe() const;
};

/// Throws UsageError for a file that is no table, has no rows, or could be read in two ways.
TableLayout detect_layout(const std::filesystem::path& path, const TableHints& hints);

}  // namespace roundel::data

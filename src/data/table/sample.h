#pragma once

// The first rows of a file, from which its layout is judged.

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/table/records.h"
#include "os/text_input.h"

namespace roundel::data {

struct SampleRow {
  /// Trimmed.
  std::vector<std::string> cells;
  std::size_t line = 0;
  std::size_t last_line = 0;
  bool has_quotes = false;
  /// Whether a space follows the first separator, as in prose.
  bool is_spaced = false;

  [[nodiscard]] std::string_view cell(std::size_t column) const {
    return column < cells.size() ? std::string_view(cells[column]) : "";
  }
  [[nodiscard]] std::size_t filled() const;
  /// The number of cells up to the last that holds something.
  [[nodiscard]] std::size_t reach() const;
};

/// Under one separator, and without blank rows.
struct Sample {
  Sample(std::string_view text, const Dialect& dialect, const std::filesystem::path& path,
         std::size_t first_line);

  /// Of the rows from `row` on that differ from `header`, which files that were joined repeat.
  [[nodiscard]] std::vector<ColumnProfile> profile(std::size_t row, std::size_t columns,
                                                   std::span<const std::string> header) const;

  char separator;
  std::vector<SampleRow> rows;
  /// What ended the rows early. The separator may be wrong, or the text may end within quotes.
  std::string failure;
  /// The commonest number of fields above 1, and how many rows have it.
  std::size_t width = 1;
  std::size_t agreeing = 0;
  /// Without the columns at the end that are empty in every row.
  std::size_t filled_width = 1;
};

/// Whole lines: a mebibyte of them, or more if they are long.
std::string read_top(const std::filesystem::path& path, const Encoding& encoding);

}  // namespace roundel::data

#pragma once

// How a CSV file is laid out, judged from its first rows.

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::data {

struct CsvLayout {
  std::filesystem::path path{};
  char separator = ',';
  /// Every row has this many fields, and perhaps empty ones after them.
  std::size_t width = 0;
  /// Columns from here on were empty in the rows seen.
  std::size_t filled_width = 0;
  /// Empty if the file has none.
  std::vector<std::string> header{};
  /// Rows above the header or the data, which are skipped.
  std::size_t title_rows = 0;
  /// Rows that begin before this line are not data.
  std::size_t first_line = 1;

  /// The column with this name in the header; failing that, with it in another case.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  /// A line for the user.
  [[nodiscard]] std::string describe() const;
};

/// What is known beforehand.
struct CsvHints {
  std::optional<char> separator{};
  std::optional<bool> has_header{};
  /// The label is the best sign of a header, since only there its cell is not one of two values.
  /// The name is tried first.
  std::optional<std::string> label_name{};
  std::optional<std::size_t> label_column{};
};

CsvLayout detect_layout(const std::filesystem::path& path, const CsvHints& hints);
/// Of a file that holds only numbers, so that rows of words at its top are a title or a header.
CsvLayout detect_layout_of_numbers(const std::filesystem::path& path, std::size_t width);

}  // namespace roundel::data

#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/table/fields.h"
#include "os/text_input.h"

namespace roundel::data {

/// What the user has said about a table's files. The rest is judged from each file.
struct TableFormat {
  Encoding encoding{};
  std::optional<char> separator{};
  std::optional<Quoting> quoting{};
  std::optional<bool> has_header{};

  /// Differs between any two formats.
  [[nodiscard]] std::string identity() const;
};

/// What a command expects of a table.
struct TableHints {
  TableFormat format{};
  /// Columns that it will look for. A row near the top with one of these names is the header.
  std::vector<std::string> names{};
  /// Words that headers of such tables often have.
  std::vector<std::string> usual_words{};
  /// Values of its label, so that a row with one is data.
  std::vector<std::string> known_values{};
  /// Of a label with two classes. A third value there is the best sign of a header.
  std::optional<std::size_t> label_column{};
  bool may_have_one_column = false;
  /// Then spaces never separate columns.
  bool holds_prose = false;
  /// Whether the flag is `--header` and `--no-header`, or `--header yes` and `--header no`.
  bool has_boolean_header_flag = false;
};

/// "auto", which gives nothing, "tab", "space" or one character. Throws UsageError.
std::optional<char> parse_separator(std::string_view text);
/// "auto", which gives nothing, "doubled", "backslash" or "none". Throws UsageError.
std::optional<Quoting> parse_quoting(std::string_view text);

}  // namespace roundel::data

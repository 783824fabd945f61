#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::data {

/// Spells rows of predictions: cells of text, and then a score. Threads may share it.
///
/// Cells are UTF-8, in which lone surrogates may stand, as Python has them for the bytes of a file
/// name that are not UTF-8. Both formats spell those as \udcXX.
class RowFormat {
 public:
  enum class Kind : std::uint8_t {
    /// For spreadsheets too, so what they would run as a formula gets an apostrophe.
    kCsv,
    /// Every cell is exact.
    kJsonLines
  };

  /// `names` are those of the cells, and distinct; the last column is always "score".
  RowFormat(Kind kind, std::span<const std::string> names);

  /// What comes before the first row.
  [[nodiscard]] const std::string& header() const { return header_; }
  /// The bytes of names that each row repeats.
  [[nodiscard]] std::size_t overhead() const;

  /// Appends all that comes before the score, which need not be known yet. An absent cell is a
  /// null.
  void begin_row(std::span<const std::string_view> cells, std::string& text) const;
  void begin_row(std::span<const std::optional<std::string_view>> cells, std::string& text) const;
  /// Completes the row that `text` ends with. `score` is a decimal number, or empty for none.
  void end_row(std::string_view score, std::string& text) const;

 private:
  template <typename Cell>
  void append_cells(std::span<const Cell> cells, std::string& text) const;

  Kind kind_;
  std::string header_;
  /// Of JSON: what comes before each cell, and before the score.
  std::vector<std::string> keys_;
};

}  // namespace roundel::data

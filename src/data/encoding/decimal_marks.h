#pragma once

// Whether a file writes its numbers with a decimal point or a decimal comma.

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/preparation.h"

namespace roundel::data {

/// What the cells of one column show.
struct DecimalEvidence {
  /// Takes a cell that is not missing, and returns its value with either mark.
  std::optional<double> add(std::string_view cell, std::size_t row);
  DecimalEvidence& operator+=(const DecimalEvidence& other);
  /// The one that more cells can be read with.
  [[nodiscard]] std::optional<char> mark() const;
  /// Why `ambiguous_cell` cannot be read, and the remedy.
  [[nodiscard]] std::string doubt(std::string_view column) const;

  std::size_t numbers_with_point = 0;
  std::size_t numbers_with_comma = 0;
  /// The first cell, such as "1,234", that is a different number with each mark.
  std::string ambiguous_cell{};
  std::size_t ambiguous_row = 0;
};

struct DecimalClues {
  /// By column of the preparation.
  std::span<const DecimalEvidence> evidence;
  /// Of the file.
  char separator = ',';
  /// The user's word.
  std::optional<char> given{};
  /// The file and the line of a row.
  std::function<std::string(std::size_t)> locate;
};

/// By column of the preparation. A numerical column that can be read both ways follows the others
/// of its file, then the training file, or else the separator; failing all that it is refused.
/// Nothing where the mark is unknown and has not mattered.
std::vector<std::optional<char>> decide_decimals(const Preparation& preparation,
                                                 const DecimalClues& clues);

}  // namespace roundel::data

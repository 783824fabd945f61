#include "data/encoding/decimal_marks.h"

#include <algorithm>
#include <set>

#include "data/refuse.h"
#include "data/table/cells.h"

namespace roundel::data {

std::optional<double> DecimalEvidence::add(std::string_view cell, std::size_t row) {
  const bool has_mark = std::ranges::any_of(cell, [](char c) { return c == '.' || c == ','; });
  const std::optional<double> with_point = parse_number(cell, '.');
  const std::optional<double> with_comma = has_mark ? parse_number(cell, ',') : with_point;
  numbers_with_point += with_point ? 1 : 0;
  numbers_with_comma += with_comma ? 1 : 0;
  if (with_point && with_comma && with_point != with_comma && ambiguous_cell.empty()) {
    ambiguous_cell = cell;
    ambiguous_row = row;
  }
  return with_point ? with_point : with_comma;
}

DecimalEvidence& DecimalEvidence::operator+=(const DecimalEvidence& other) {
  numbers_with_point += other.numbers_with_point;
  numbers_with_comma += other.numbers_with_comma;
  if (!other.ambiguous_cell.empty() &&
      (ambiguous_cell.empty() || other.ambiguous_row < ambiguous_row)) {
    ambiguous_cell = other.ambiguous_cell;
    ambiguous_row = other.ambiguous_row;
  }
  return *this;
}

std::optional<char> DecimalEvidence::mark() const {
  if (numbers_with_point == numbers_with_comma) return std::nullopt;
  return numbers_with_point > numbers_with_comma ? '.' : ',';
}

std::string DecimalEvidence::doubt(std::string_view column) const {
  return fmt::format(
      "{} in the column {} may have a decimal mark or grouped thousands; give --decimal point or "
      "--decimal comma",
      excerpt(ambiguous_cell), excerpt(column));
}

std::vector<std::optional<char>> decide_decimals(const Preparation& preparation,
                                                 const DecimalClues& clues) {
  const std::vector<std::size_t> numerical = preparation.columns_of(ColumnKind::kNumerical);
  std::set<char> evident;
  for (const std::size_t index : numerical) {
    if (const std::optional<char> mark = clues.evidence[index].mark()) evident.insert(*mark);
  }
  std::vector<std::optional<char>> marks(preparation.columns.size());
  for (const std::size_t index : numerical) {
    const DecimalEvidence& own = clues.evidence[index];
    std::optional<char>& mark = marks[index];
    mark = clues.given ? clues.given : own.mark();
    if (!mark && evident.size() == 1) mark = *evident.begin();
    if (!mark && clues.separator == preparation.separator)
      mark = preparation.columns[index].decimal;
    if (!mark && clues.separator == ',') mark = '.';
    if (mark || own.ambiguous_cell.empty()) continue;
    if (clues.separator == ';' || own.ambiguous_cell.find(',') != std::string::npos) {
      refuse("{}: {}", clues.locate(own.ambiguous_row), own.doubt(preparation.columns[index].name));
    }
    mark = '.';
  }
  return marks;
}

}  // namespace roundel::data

#pragma once

// What is learnt from the training rows of a table's column.

#include <cstddef>
#include <functional>
#include <string>

#include "data/encoding/cell_encoding.h"
#include "data/encoding/decimal_marks.h"
#include "data/prepare/csv_tables.h"
#include "data/prepare/identifiers.h"

namespace roundel::data {

/// How far a column's cells are numbers, and how those are written.
struct Survey {
  static Survey of(const CsvTables& tables, CsvColumn column, const MissingMarks& missing);

  /// Whether nine tenths of the values, or all but one of five or more, are numbers.
  [[nodiscard]] bool is_mostly_numbers() const;

  /// Cells that are not missing as a category, and as a number.
  std::size_t categories = 0;
  std::size_t values = 0;
  DecimalEvidence decimals{};
  IdentifierSigns identifiers{};
};

struct KindDecision {
  ColumnKind kind = ColumnKind::kIgnored;
  /// For the user. Empty where it goes without saying.
  std::string reason{};
};

/// For a column that no flag has given a kind. Refuses ids that have been rounded.
KindDecision decide_kind(const CsvTables& tables, CsvColumn column, const std::string& name,
                         const Survey& survey, const MissingMarks& missing);

/// Calls its argument on every value that is not missing.
using ColumnValues = std::function<void(const std::function<void(double)>&)>;

/// The centre is the median, and the spread the median distance of the values that differ from it.
/// So the map is nearly linear where most values lie and logarithmic in the tails, even in a column
/// that is mostly zeros. The medians come from at most 65536 of the `count` values, evenly spaced.
Normalization fit_normalization(const ColumnValues& values, std::size_t count);

}  // namespace roundel::data

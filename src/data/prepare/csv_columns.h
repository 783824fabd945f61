#pragma once

// What a column of a table holds, and how it is turned into a model's input.

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/prepare/csv_tables.h"

namespace roundel::data {

/// The marks that users add to the usual ones for a missing value.
struct MissingMarks {
  std::vector<std::string> extra;

  [[nodiscard]] bool category(std::string_view cell) const;
  [[nodiscard]] bool number(std::string_view cell) const;
};

/// How far a column's cells are numbers.
struct Survey {
  static Survey of(const CsvTables& tables, CsvColumn column, const MissingMarks& missing);

  /// Whether nine tenths of the values, or all but one of five or more, are numbers.
  [[nodiscard]] bool is_mostly_numbers() const;
  /// The decimal mark that more cells can be read with.
  [[nodiscard]] std::optional<char> evident_decimal() const;

  /// Cells that are not missing as a category, and as a number.
  std::size_t categories = 0;
  std::size_t values = 0;
  std::size_t numbers_with_point = 0;
  std::size_t numbers_with_comma = 0;
  /// The first cell, such as "1,234", that is a different number with each mark.
  std::string ambiguous_cell{};
  std::size_t ambiguous_row = 0;
};

/// (asinh((x - centre) / spread) - mean) / deviation. The centre is the median, and the spread the
/// median distance of the values that differ from it. So the map is nearly linear where most values
/// lie and logarithmic in the tails, even in a column that is mostly zeros.
struct Normalization {
  /// Calls its argument on every value that is not missing.
  using Values = std::function<void(const std::function<void(double)>&)>;
  /// The medians come from at most 65536 of the `count` values, evenly spaced.
  static Normalization fit(const Values& values, std::size_t count);

  [[nodiscard]] double compress(double x) const;
  [[nodiscard]] float operator()(double x) const;

  double centre = 0;
  double spread = 1;
  double mean = 0;
  double deviation = 1;
};

/// The two classes of a label.
class LabelClasses {
 public:
  /// From the training file. The positive class is `positive` if given; otherwise the larger
  /// number, the word for yes, or the rarer value.
  LabelClasses(const CsvTables& tables, CsvColumn column,
               const std::optional<std::string>& positive);

  /// 0 or 1. Refuses anything else.
  std::int32_t classify(std::size_t file, std::size_t row, std::string_view cell);

  /// As first spelled.
  [[nodiscard]] const std::string& name(std::size_t label) const {
    return classes_[label].spelling;
  }
  [[nodiscard]] std::size_t count(std::size_t label) const { return classes_[label].count; }
  /// Whether rows of one class follow each other far more often than chance would have it.
  [[nodiscard]] bool is_sorted() const;

 private:
  struct Class {
    std::string key;
    std::string spelling;
    std::size_t count = 0;
  };

  [[nodiscard]] bool first_is_positive(const std::optional<std::string>& positive) const;

  const CsvTables& tables_;
  std::vector<Class> classes_;
  /// The spelling of each class that was seen last, to save working out the key.
  std::array<std::optional<std::string>, 2> recent_;
  std::size_t changes_ = 0;
};

}  // namespace roundel::data

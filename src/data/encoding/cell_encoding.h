#pragma once

// How a cell becomes a number, an id or a label. Preparing data, preparing it like a model's, and
// scoring raw rows all go through these, so that they cannot disagree.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "data/encoding/vocabulary.h"
#include "data/preparation.h"
#include "roundel/errors.h"

namespace roundel::data {

/// Gives only the cause. Whoever knows the file and the line catches it, and adds those.
class BadCell : public UsageError {
 public:
  using UsageError::UsageError;
};

/// The usual marks of a missing value, and those that the user added.
struct MissingMarks {
  std::vector<std::string> extra;

  [[nodiscard]] bool is_extra(std::string_view cell) const;
  [[nodiscard]] bool category(std::string_view cell) const;
  [[nodiscard]] bool number(std::string_view cell) const;
};

/// The digits of a whole number, with its sign and leading zeros, from "017", "017.0" or "1e+05":
/// as programs write ids that have passed through floating point unharmed.
std::optional<std::string> whole_number(std::string_view cell);
/// The same, and also from "17,000" or "17 000", as a spreadsheet may show an id.
std::optional<std::string> id_digits(std::string_view cell);
/// Whether it is like "1.23457E+15", which is what a spreadsheet leaves of a long id.
bool is_rounded_id(std::string_view cell);
/// Why such a cell cannot be taken, and the remedy.
std::string lost_digits(std::string_view cell, std::string_view column);

/// A table's numerical column, in one file.
class NumberEncoder {
 public:
  /// Without a decimal mark, a cell must show its own. The arguments must outlive this.
  NumberEncoder(const PreparedColumn& column, std::optional<char> decimal,
                const MissingMarks& missing)
      : column_(&column), decimal_(decimal), missing_(&missing) {}

  /// Nothing if it is missing. Throws BadCell.
  [[nodiscard]] std::optional<double> read(std::string_view cell) const;
  /// Not yet rounded to half precision.
  [[nodiscard]] float normalize(std::optional<double> value) const {
    return value ? column_->normalization(*value) : 0.0F;
  }

 private:
  const PreparedColumn* column_;
  std::optional<char> decimal_;
  const MissingMarks* missing_;
};

/// A table's categorical column. A value that the vocabulary lacks, but that is another spelling of
/// a whole number in it, gets that number's id. Leading zeros tell numbers apart only if the
/// vocabulary shows that they do. The words true and false are found in any case.
class CategoryEncoder {
 public:
  /// The vocabulary is frozen. The other arguments must outlive this.
  CategoryEncoder(const PreparedColumn& column, Vocabulary vocabulary, const MissingMarks& missing);

  /// 0 for a value that is missing or unknown. Throws BadCell.
  [[nodiscard]] std::int32_t operator()(std::string_view cell) const;
  /// Whether "07" and "7" are different values.
  [[nodiscard]] bool zeros_count() const { return zeros_count_; }

 private:
  const PreparedColumn* column_;
  Vocabulary vocabulary_;
  const MissingMarks* missing_;
  bool zeros_count_ = false;
  bool has_long_numbers_ = false;
  /// Of the words false and true, in any case.
  std::array<std::int32_t, 2> truth_ids_{};
  /// Ids by the shortest spelling of their number, where the vocabulary has a longer one.
  std::unordered_map<std::string, std::int32_t> shortened_;
};

/// Throws BadCell.
[[noreturn]] void refuse_third_class(std::string_view cell,
                                     const std::array<std::string, 2>& classes);

class LabelEncoder {
 public:
  /// `classes` are the negative and the positive label. `missing` must outlive this.
  LabelEncoder(const std::array<std::string, 2>& classes, const MissingMarks& missing);

  /// 0 or 1, or nothing if it is missing. Throws BadCell.
  [[nodiscard]] std::optional<std::int32_t> operator()(std::string_view cell) const;

 private:
  std::array<std::string, 2> classes_;
  std::array<std::string, 2> keys_;
  const MissingMarks* missing_;
};

/// One of the integers of Criteo's logs, in column 1 to 13. Nothing if it is empty. Throws BadCell.
std::optional<double> read_criteo_integer(std::string_view cell, std::size_t column);

}  // namespace roundel::data

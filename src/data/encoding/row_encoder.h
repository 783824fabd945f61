#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/encoding/cell_encoding.h"
#include "data/encoding/column_match.h"
#include "data/preparation.h"
#include "data/table/layout.h"

namespace roundel::data {

struct RowOptions {
  /// The user's --decimal and --missing.
  std::optional<char> decimal{};
  std::vector<std::string> missing{};
};

/// Turns the raw rows of one file, with or without labels, into the very numbers and ids that
/// prepared data would hold. Threads may share it. Every failure is a UsageError with the file, the
/// line and the cause.
class RowEncoder {
 public:
  using Cells = std::span<const std::string_view>;

  /// `layout` comes from `detect_layout_like`. Matches the columns, reads the first rows for their
  /// decimal marks, and reads and checks the vocabularies.
  RowEncoder(Preparation preparation, const TableLayout& layout, const RowOptions& options = {});
  RowEncoder(const RowEncoder&) = delete;
  RowEncoder& operator=(const RowEncoder&) = delete;

  /// A value for each numerical feature, rounded to half precision.
  void encode_numbers(Cells cells, std::size_t line, std::span<float> values) const;
  /// An id for each categorical feature.
  void encode_ids(Cells cells, std::size_t line, std::span<std::int32_t> ids) const;

  /// Where the file has each of the preparation's columns, if it does.
  [[nodiscard]] const std::vector<std::optional<std::size_t>>& positions() const {
    return positions_;
  }
  /// The preparation's marks, and those of the options.
  [[nodiscard]] const MissingMarks& missing() const { return missing_; }

  /// 0 or 1. Nothing if the file or this row has none.
  [[nodiscard]] std::optional<std::int32_t> label(Cells cells, std::size_t line) const;

 private:
  [[nodiscard]] std::string locate(std::size_t line) const;

  const Preparation preparation_;
  std::filesystem::path path_;
  bool is_criteo_;
  MissingMarks missing_;
  std::vector<std::optional<std::size_t>> positions_;
  std::optional<std::size_t> label_position_;
  LabelEncoder labels_;
  /// Of the features, in the file.
  std::vector<std::size_t> number_positions_;
  std::vector<std::size_t> id_positions_;
  /// For a table.
  std::vector<NumberEncoder> numbers_;
  std::vector<CategoryEncoder> categories_;
  /// For Criteo's logs.
  std::vector<Vocabulary> vocabularies_;
};

}  // namespace roundel::data

#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/encoding/row_encoder.h"
#include "data/preparation.h"
#include "data/table/chunks.h"
#include "data/table/layout.h"
#include "data/table/row_format.h"
#include "recommender/scoring/options.h"

namespace roundel::recommender {

/// Rows as the model takes them.
struct EncodedRows {
  std::size_t count = 0;
  /// [rows, numerical features].
  std::vector<float> numerical{};
  /// [rows, tables].
  std::vector<std::int32_t> ids{};
};

/// What some rows hold in one categorical column.
struct ColumnTally {
  void add_example(std::string_view value);

  std::size_t known = 0;
  std::size_t unknown = 0;
  /// The first few unknown values, all distinct.
  std::vector<std::string> examples{};
};

struct RowTally {
  void add(const RowTally& other);

  std::size_t rows = 0;
  /// Rows of separators alone that were left out.
  std::size_t padding = 0;
  /// By feature.
  std::vector<ColumnTally> categorical{};
  std::vector<bool> has_number{};
};

/// One chunk of the input, ready for the model and for the output.
struct RowBlock {
  EncodedRows rows;
  /// The output of each row, as far as its score. Row i is from `bounds[i]` to `bounds[i + 1]`.
  std::string text;
  std::vector<std::size_t> bounds{0};
  RowTally tally;
  /// Rows of separators alone after the others. They count only if a later block has a row.
  std::size_t empty_rows = 0;
};

/// A file of raw rows, matched to a model's columns. Threads may share it.
class TableInput {
 public:
  struct Feature {
    std::string name;
    /// In the file.
    std::size_t position = 0;
    /// Of a categorical one.
    std::filesystem::path vocabulary{};
  };

  /// Reads the file's first rows, and the vocabularies. Throws UsageError.
  TableInput(const data::Preparation& preparation, const ScoringOptions& options);

  [[nodiscard]] const data::TableLayout& layout() const { return layout_; }
  [[nodiscard]] const std::vector<Feature>& numerical() const { return numerical_; }
  [[nodiscard]] const std::vector<Feature>& categorical() const { return categorical_; }
  /// For the output: distinct, and none is "score".
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

  /// Throws UsageError, with the line, for a bad row.
  [[nodiscard]] RowBlock read(const data::TextChunk& chunk, const data::RowFormat& format) const;
  /// So many rows in which every value is missing.
  [[nodiscard]] RowBlock empty_rows(std::size_t count, const data::RowFormat& format) const;
  /// Whether the model has an id for this value of a categorical feature.
  [[nodiscard]] bool knows(std::size_t feature, std::string_view value) const;

 private:
  using Cells = std::span<const std::string_view>;

  [[nodiscard]] RowBlock empty_block() const;
  void add_row(Cells cells, Cells verbatim, std::size_t line, const data::RowFormat& format,
               RowBlock& block) const;
  void add_empty_rows(std::size_t count, const data::RowFormat& format, RowBlock& block) const;
  void count(std::span<const std::string_view> cells, std::span<const std::int32_t> ids,
             RowTally& tally) const;

  data::TableLayout layout_;
  data::RowEncoder encoder_;
  std::vector<Feature> numerical_;
  std::vector<Feature> categorical_;
  std::vector<std::string> names_;
};

}  // namespace roundel::recommender

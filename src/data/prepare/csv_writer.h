#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/prepare/csv_columns.h"
#include "data/prepare/row_split.h"
#include "data/prepare/workspace.h"

namespace roundel::data {

/// Writes a table's columns into the files of both splits. Threads may share it, each with another
/// column. Its steps are not repeated when a run resumes.
class CsvWriter {
 public:
  /// A column's training rows and its test rows.
  using Parts = std::array<CsvColumn, 2>;

  /// All the arguments must outlive this. With a seed, the training rows are shuffled.
  CsvWriter(const Workspace& workspace, const CsvTables& tables,
            const std::array<SplitRows, 2>& splits, const MissingMarks& missing,
            std::optional<std::uint64_t> seed);

  void write_labels(const Parts& parts, const LabelEncoder& encode) const;

  // These two return a remark for the user. With a survey, they first fit `column` to the training
  // rows. Without one it is a model's, whose vocabulary has been staged.
  std::string write_numbers(std::size_t feature, PreparedColumn& column, const Parts& parts,
                            const std::array<std::optional<char>, 2>& decimals,
                            const Survey* survey) const;
  std::string write_ids(std::size_t feature, PreparedColumn& column, const Parts& parts,
                        const Survey* survey, std::uint64_t threshold) const;

  /// Once all numerical features are written.
  void join_numbers(std::size_t features) const;
  /// The line of its file that each test row came from.
  void write_test_lines() const;

 private:
  [[nodiscard]] ColumnWriter writer(std::size_t split, std::string_view name,
                                    std::size_t row_bytes) const;
  [[nodiscard]] std::filesystem::path halves(std::size_t split, std::size_t feature) const;
  [[nodiscard]] Vocabulary count_values(CsvColumn column, const Survey& survey) const;

  const Workspace& workspace_;
  const CsvTables& tables_;
  const std::array<SplitRows, 2>& splits_;
  const MissingMarks& missing_;
  std::optional<Shuffle> shuffle_;
};

inline constexpr std::string_view kTestLinesFile = "test/lines.txt";

}  // namespace roundel::data

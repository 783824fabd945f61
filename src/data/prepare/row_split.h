#pragma once

// Which rows of the files become which split.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "data/encoding/cell_encoding.h"
#include "data/prepare/csv_tables.h"

namespace roundel::data {

// Splits, as indices.
inline constexpr std::size_t kTrain = 0;
inline constexpr std::size_t kTest = 1;

/// The rows of one file that make a split.
struct SplitRows {
  [[nodiscard]] std::size_t count() const { return labels[0] + labels[1]; }
  [[nodiscard]] CsvColumn column(std::size_t index) const {
    return {.file = file, .index = index, .rows = &chosen};
  }

  std::size_t file = 0;
  /// For each row of the file.
  std::vector<bool> chosen{};
  /// How many there are of each class.
  std::array<std::size_t, 2> labels{};
};

/// All rows of a file that have a label. One without is refused, unless `skip_unlabelled`.
SplitRows labelled_rows(const CsvTables& tables, CsvColumn label, const LabelEncoder& encode,
                        bool skip_unlabelled);

/// How many of `rows` a share of them is. Unless it is 0 or 1, each side gets one if it can.
std::size_t share_of(std::size_t rows, double share);

/// Takes a share of the rows out of `rows`, and returns them. With a seed it is that share of each
/// class, drawn uniformly; without one it is the last rows.
SplitRows hold_out(SplitRows& rows, const CsvTables& tables, std::size_t label_index,
                   const LabelEncoder& encode, double share, std::optional<std::uint64_t> seed);

}  // namespace roundel::data

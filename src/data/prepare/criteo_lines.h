#pragma once

// Criteo's click logs: lines of a label, 13 integers and 26 hashed strings, separated by tabs.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

#include "data/preparation.h"
#include "data/prepare/spool.h"

namespace roundel::data {

// A block has a column for each categorical feature, and then these. The first two are as their
// files store them; the last is a 64-bit count of the values that were out of range.
inline constexpr std::size_t kCriteoLabelColumn = kCriteoCategorical;
inline constexpr std::size_t kCriteoNumericalColumn = kCriteoCategorical + 1;
inline constexpr std::size_t kCriteoOutOfRangeColumn = kCriteoCategorical + 2;

/// Whether the first lines all lack the label's field, as those of Kaggle's test.txt do.
bool is_unlabelled(const TextSource& source);

void parse_criteo_lines(const std::filesystem::path& path, CriteoScale scale,
                        const TextChunk& chunk, Block& block);

/// A categorical column of a block, decoded.
struct CriteoValues {
  struct Text {
    std::size_t row;
    std::string_view value;
  };

  void decode(std::size_t rows, std::string_view bytes);

  /// A key for each row (see Vocabulary); 0 where the value is missing or among `texts`.
  std::vector<std::uint32_t> keys;
  std::vector<Text> texts;
};

}  // namespace roundel::data

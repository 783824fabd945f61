#include "data/prepare/row_split.h"

#include <algorithm>
#include <cmath>

#include "data/random.h"

namespace roundel::data {

SplitRows labelled_rows(const CsvTables& tables, CsvColumn label, const LabelEncoder& encode,
                        bool skip_unlabelled) {
  SplitRows rows{.file = label.file, .chosen = std::vector<bool>(tables.rows(label.file))};
  tables.for_each(label, [&](std::size_t row, std::string_view cell) {
    if (const std::optional<std::int32_t> value = encode(cell)) {
      rows.chosen[row] = true;
      ++rows.labels[static_cast<std::size_t>(*value)];
    } else if (!skip_unlabelled) {
      throw BadCell("the label is missing; --skip_unlabelled leaves such rows out");
    }
  });
  return rows;
}

std::size_t share_of(std::size_t rows, double share) {
  const auto count = static_cast<std::size_t>(std::llround(share * static_cast<double>(rows)));
  if (share == 0 || share == 1) return count;
  return rows < 2 ? 0 : std::clamp<std::size_t>(count, 1, rows - 1);
}

SplitRows hold_out(SplitRows& rows, const CsvTables& tables, std::size_t label_index,
                   const LabelEncoder& encode, double share, std::optional<std::uint64_t> seed) {
  SplitRows held{.file = rows.file, .chosen = std::vector<bool>(rows.chosen.size())};
  const std::array wanted{share_of(rows.labels[0], share), share_of(rows.labels[1], share)};
  const std::size_t last_rows = share_of(rows.count(), share);
  // The shuffle takes the sequence at position 0.
  const std::uint64_t key = random_bits(seed.value_or(0), 1);
  std::array<std::size_t, 2> left = rows.labels;
  tables.for_each(rows.column(label_index), [&](std::size_t row, std::string_view cell) {
    const auto label = static_cast<std::size_t>(encode(cell).value_or(0));
    // Selection sampling: the chance is the number still wanted over the number left.
    const bool is_held =
        seed ? random_below(left[label], key, row) < wanted[label] - held.labels[label]
             : left[0] + left[1] <= last_rows;
    --left[label];
    if (!is_held) return;
    held.chosen[row] = true;
    ++held.labels[label];
    rows.chosen[row] = false;
    --rows.labels[label];
  });
  return held;
}

}  // namespace roundel::data

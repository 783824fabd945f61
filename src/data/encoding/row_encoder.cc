#include "data/encoding/row_encoder.h"

#include <algorithm>
#include <array>
#include <utility>

#include "data/encoding/decimal_marks.h"
#include "data/refuse.h"
#include "data/values.h"
#include "os/file.h"

namespace roundel::data {
namespace {

void round_to_half(std::span<float> values) {
  std::array<std::byte, 256> halves{};
  while (!values.empty()) {
    const std::span<float> part = values.first(std::min(values.size(), halves.size() / kHalfBytes));
    encode_numerical(part, halves.data());
    decode_numerical(halves.data(), part);
    values = values.subspan(part.size());
  }
}

}  // namespace

RowEncoder::RowEncoder(Preparation preparation, const TableLayout& layout,
                       const RowOptions& options)
    : preparation_(std::move(preparation)),
      path_(layout.path),
      is_criteo_(preparation_.input == Preparation::Input::kCriteo),
      missing_{.extra = preparation_.missing},
      positions_(match_columns(preparation_, layout)),
      labels_(preparation_.classes, missing_) {
  missing_.extra.insert(missing_.extra.end(), options.missing.begin(), options.missing.end());
  // Every feature has a position.
  label_position_ = positions_[preparation_.label_column()];

  const std::vector<std::size_t> numerical = preparation_.columns_of(ColumnKind::kNumerical);
  for (const std::size_t index : numerical)
    number_positions_.push_back(positions_[index].value_or(0));
  if (!is_criteo_) {
    std::vector<DecimalEvidence> evidence(positions_.size());
    for_each_first_row(layout, [&](Cells cells, std::size_t line) {
      for (std::size_t i = 0; i < numerical.size(); ++i) {
        const std::string_view cell = cells[number_positions_[i]];
        if (!missing_.number(cell)) evidence[numerical[i]].add(cell, line);
      }
    });
    const std::vector<std::optional<char>> marks =
        decide_decimals(preparation_, {.evidence = evidence,
                                       .separator = layout.separator,
                                       .given = options.decimal,
                                       .locate = [&](std::size_t line) { return locate(line); }});
    for (const std::size_t index : numerical) {
      numbers_.emplace_back(preparation_.columns[index], marks[index], missing_);
    }
  }

  const std::vector<std::size_t> categorical = preparation_.columns_of(ColumnKind::kCategorical);
  for (std::size_t feature = 0; feature < categorical.size(); ++feature) {
    const std::size_t index = categorical[feature];
    id_positions_.push_back(positions_[index].value_or(0));
    Vocabulary vocabulary = Vocabulary::read(preparation_.directory / vocabulary_file(feature),
                                             preparation_.columns[index], is_criteo_);
    if (is_criteo_) {
      vocabularies_.push_back(std::move(vocabulary));
    } else {
      categories_.emplace_back(preparation_.columns[index], std::move(vocabulary), missing_);
    }
  }
}

std::string RowEncoder::locate(std::size_t line) const {
  return fmt::format("{}, line {}", quote_path(path_), line);
}

void RowEncoder::encode_numbers(Cells cells, std::size_t line, std::span<float> values) const {
  const CriteoScale scale = preparation_.criteo_scale;
  try {
    for (std::size_t i = 0; i < number_positions_.size(); ++i) {
      const std::string_view cell = cells[number_positions_[i]];
      if (is_criteo_) {
        const std::optional<double> value = read_criteo_integer(cell, number_positions_[i]);
        values[i] = value ? scale(*value) : scale.missing;
      } else {
        values[i] = numbers_[i].normalize(numbers_[i].read(cell));
      }
    }
  } catch (const BadCell& bad) {
    refuse("{}: {}", locate(line), bad.what());
  }
  round_to_half(values.first(number_positions_.size()));
}

void RowEncoder::encode_ids(Cells cells, std::size_t line, std::span<std::int32_t> ids) const {
  try {
    for (std::size_t i = 0; i < id_positions_.size(); ++i) {
      const std::string_view cell = cells[id_positions_[i]];
      ids[i] = is_criteo_ ? vocabularies_[i].look_up_key_or_text(cell) : categories_[i](cell);
    }
  } catch (const BadCell& bad) {
    refuse("{}: {}", locate(line), bad.what());
  }
}

std::optional<std::int32_t> RowEncoder::label(Cells cells, std::size_t line) const {
  if (!label_position_) return std::nullopt;
  try {
    return labels_(cells[*label_position_]);
  } catch (const BadCell& bad) {
    refuse("{}: {}", locate(line), bad.what());
  }
}

}  // namespace roundel::data

#include "recommender/scoring/table_input.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "data/encoding/column_match.h"
#include "data/table/rows.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

using Positions = std::vector<std::optional<std::size_t>>;

constexpr std::size_t kExamples = 16;
constexpr std::size_t kMaxExampleBytes = 1000;

/// The file's own names, or without a header those of the model.
std::vector<std::string> output_names(const data::Preparation& preparation,
                                      const data::TableLayout& layout, const Positions& positions) {
  std::vector<std::string> names = layout.header;
  names.resize(layout.width);
  for (std::size_t i = 0; layout.header.empty() && i < positions.size(); ++i) {
    if (const std::optional<std::size_t> at = positions[i])
      names[*at] = preparation.columns[i].name;
  }
  // A name that is made up here never takes the place of one that the file has.
  std::set<std::string> taken(names.begin(), names.end());
  std::set<std::string> used{"", "score"};
  for (std::size_t i = 0; i < names.size(); ++i) {
    std::string& name = names[i];
    if (used.insert(name).second) continue;
    if (name.empty()) name = data::positional_name(i);
    if (name == "score") name = "input_score";
    while (!taken.insert(name).second) name += fmt::format("_{}", i);
  }
  return names;
}

}  // namespace

void ColumnTally::add_example(std::string_view value) {
  if (examples.size() == kExamples || value.size() > kMaxExampleBytes) return;
  if (std::ranges::find(examples, value) == examples.end()) examples.emplace_back(value);
}

void RowTally::add(const RowTally& other) {
  rows += other.rows;
  padding += other.padding;
  categorical.resize(other.categorical.size());
  for (std::size_t i = 0; i < categorical.size(); ++i) {
    categorical[i].known += other.categorical[i].known;
    categorical[i].unknown += other.categorical[i].unknown;
    for (const std::string& value : other.categorical[i].examples)
      categorical[i].add_example(value);
  }
  has_number.resize(other.has_number.size());
  for (std::size_t i = 0; i < has_number.size(); ++i) {
    if (other.has_number[i]) has_number[i] = true;
  }
}

TableInput::TableInput(const data::Preparation& preparation, const ScoringOptions& options)
    : layout_(data::detect_layout_like(preparation, options.input, {.format = options.format})),
      encoder_(preparation, layout_, {.decimal = options.decimal, .missing = options.missing}) {
  const Positions& positions = encoder_.positions();
  names_ = output_names(preparation, layout_, positions);
  const auto features_of = [&](data::ColumnKind kind) {
    std::vector<Feature> features;
    for (const std::size_t column : preparation.columns_of(kind)) {
      features.push_back({preparation.columns[column].name, positions[column].value_or(0)});
    }
    return features;
  };
  numerical_ = features_of(data::ColumnKind::kNumerical);
  categorical_ = features_of(data::ColumnKind::kCategorical);
  for (std::size_t i = 0; i < categorical_.size(); ++i) {
    categorical_[i].vocabulary = preparation.directory / data::vocabulary_file(i);
  }
}

void TableInput::count(std::span<const std::string_view> cells, std::span<const std::int32_t> ids,
                       RowTally& tally) const {
  const data::MissingMarks& missing = encoder_.missing();
  for (std::size_t i = 0; i < ids.size(); ++i) {
    ColumnTally& column = tally.categorical[i];
    if (ids[i] != 0) {
      ++column.known;
    } else if (const std::string_view cell = cells[categorical_[i].position];
               !missing.category(cell)) {
      ++column.unknown;
      column.add_example(cell);
    }
  }
  for (std::size_t i = 0; i < numerical_.size(); ++i) {
    if (!tally.has_number[i]) tally.has_number[i] = !missing.number(cells[numerical_[i].position]);
  }
}

RowBlock TableInput::empty_block() const {
  RowBlock block;
  block.tally.categorical.resize(categorical_.size());
  block.tally.has_number.resize(numerical_.size());
  return block;
}

void TableInput::add_row(Cells cells, Cells verbatim, std::size_t line,
                         const data::RowFormat& format, RowBlock& block) const {
  EncodedRows& encoded = block.rows;
  block.tally.rows = ++encoded.count;
  encoded.numerical.resize(encoded.count * numerical_.size());
  encoded.ids.resize(encoded.count * categorical_.size());
  const std::span<std::int32_t> ids = std::span(encoded.ids).last(categorical_.size());
  encoder_.encode_numbers(cells, line, std::span(encoded.numerical).last(numerical_.size()));
  encoder_.encode_ids(cells, line, ids);
  count(cells, ids, block.tally);
  format.begin_row(verbatim, block.text);
  block.bounds.push_back(block.text.size());
}

void TableInput::add_empty_rows(std::size_t count, const data::RowFormat& format,
                                RowBlock& block) const {
  if (count == 0) return;
  const std::vector<std::string_view> cells(layout_.width, "");
  for (std::size_t i = 0; i < count; ++i) add_row(cells, cells, 0, format, block);
}

RowBlock TableInput::empty_rows(std::size_t count, const data::RowFormat& format) const {
  RowBlock block = empty_block();
  add_empty_rows(count, format, block);
  return block;
}

RowBlock TableInput::read(const data::TextChunk& chunk, const data::RowFormat& format) const {
  using Kind = data::TableRows::Kind;
  RowBlock block = empty_block();
  block.text.reserve(chunk.text.size());
  // Separators alone are a row whose every feature is missing, or what a spreadsheet writes for a
  // blank row. They are the latter if they would lack a label or an id too, or end the file.
  const bool has_only_features = layout_.width == numerical_.size() + categorical_.size();
  std::vector<std::string_view> verbatim(layout_.width);
  for (data::TableRows rows(layout_, chunk); rows.next_of_any_kind();) {
    if (rows.kind() == Kind::kShort) rows.refuse_width();
    if (rows.kind() == Kind::kHeader) continue;
    if (rows.kind() == Kind::kEmpty && layout_.width > 1) {
      ++(has_only_features ? block.empty_rows : block.tally.padding);
      continue;
    }
    add_empty_rows(std::exchange(block.empty_rows, 0), format, block);
    for (std::size_t i = 0; i < verbatim.size(); ++i) verbatim[i] = rows.verbatim(i);
    add_row(rows.cells(), verbatim, rows.line(), format, block);
  }
  return block;
}

bool TableInput::knows(std::size_t feature, std::string_view value) const {
  std::vector<std::string_view> cells(layout_.width);
  std::vector<std::int32_t> ids(categorical_.size());
  cells[categorical_[feature].position] = value;
  try {
    encoder_.encode_ids(cells, 0, ids);
  } catch (const UsageError&) {
    return false;
  }
  return ids[feature] != 0;
}

}  // namespace roundel::recommender

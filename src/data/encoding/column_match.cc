#include "data/encoding/column_match.h"

#include <algorithm>
#include <set>
#include <string>

#include "core/text.h"
#include "data/refuse.h"
#include "data/table/cells.h"
#include "data/table/rows.h"
#include "os/file.h"

namespace roundel::data {
namespace {

using Positions = std::vector<std::optional<std::size_t>>;

constexpr std::size_t kMaxNameBytes = 200;
constexpr std::size_t kSampleBytes = std::size_t{1} << 20;

const std::string& header_name(const PreparedColumn& column) {
  return column.full_name.empty() ? column.name : column.full_name;
}

bool is_feature(const PreparedColumn& column) {
  return column.kind == ColumnKind::kNumerical || column.kind == ColumnKind::kCategorical;
}

/// Every column in its order, but for `left_out`, as far as the file goes.
Positions in_order(std::size_t columns, std::size_t width, std::optional<std::size_t> left_out) {
  Positions positions(columns);
  std::size_t next = 0;
  for (std::size_t i = 0; i < columns && next < width; ++i) {
    if (i != left_out) positions[i] = next++;
  }
  return positions;
}

std::optional<std::size_t> find_once(const TableLayout& layout, const std::string& name) {
  const std::optional<std::size_t> position = layout.find(name);
  if (position && std::ranges::count(layout.header, layout.header[*position]) > 1) {
    refuse("{} has several columns named {}, so it must have the very header of the training file",
           quote_path(layout.path), excerpt(name));
  }
  return position;
}

/// Nothing if the preparation has no names of its own, and the header lacks those it was given.
std::optional<Positions> match_names(const Preparation& preparation, const TableLayout& layout) {
  const std::vector<PreparedColumn>& columns = preparation.columns;
  if (std::ranges::equal(name_columns(layout), columns, [](const auto& ours, const auto& theirs) {
        return ours.name == theirs.name &&
               (theirs.full_name.empty() || ours.full_name == theirs.full_name);
      })) {
    return in_order(columns.size(), layout.width, std::nullopt);
  }
  Positions positions;
  std::set<std::size_t> taken;
  for (const PreparedColumn& column : columns) {
    std::optional<std::size_t>& position = positions.emplace_back();
    if (column.kind == ColumnKind::kIgnored) continue;
    position = find_once(layout, header_name(column));
    if (position && !taken.insert(*position).second) {
      refuse("{} has one column {}, but the training file had several with much that name",
             quote_path(layout.path), excerpt(column.name));
    }
    if (position || !is_feature(column)) continue;
    if (!preparation.has_header) return std::nullopt;
    refuse("{} has no column {}, which the training file had", quote_path(layout.path),
           excerpt(header_name(column)));
  }
  return positions;
}

/// Whether the first rows have the label's classes, and nothing else, at this position.
bool holds_labels(const Preparation& preparation, const TableLayout& layout, std::size_t position) {
  const std::set<std::string> classes{label_class(preparation.classes[0]),
                                      label_class(preparation.classes[1]), ""};
  bool holds = position < layout.width;
  for_each_first_row(layout, [&](std::span<const std::string_view> cells, std::size_t) {
    holds = holds && classes.contains(label_class(cells[position]));
  });
  return holds;
}

/// Empty columns at the end of either file do not count.
std::optional<Positions> fit_in_order(const std::vector<PreparedColumn>& columns,
                                      const TableLayout& layout,
                                      std::optional<std::size_t> left_out) {
  if (layout.filled_width > columns.size() - (left_out ? 1 : 0)) return std::nullopt;
  Positions positions = in_order(columns.size(), layout.width, left_out);
  for (std::size_t i = 0; i < columns.size(); ++i) {
    if (!positions[i] && i != left_out && columns[i].kind != ColumnKind::kIgnored)
      return std::nullopt;
  }
  return positions;
}

Positions match_order(const Preparation& preparation, const TableLayout& layout,
                      bool expects_label) {
  const std::vector<PreparedColumn>& columns = preparation.columns;
  const std::size_t label = preparation.label_column();
  const std::optional<Positions> labelled = fit_in_order(columns, layout, std::nullopt);
  const std::optional<Positions> unlabelled = fit_in_order(columns, layout, label);
  const bool knows_classes = !preparation.classes[0].empty();
  if (labelled && (expects_label || holds_labels(preparation, layout, label))) return *labelled;
  if (labelled && !unlabelled) {
    if (!knows_classes) return *labelled;
    refuse(
        "{} has no header, and as many columns as the training file, but column {} does not hold "
        "the labels; give it a header, or only the training file's columns",
        quote_path(layout.path), label);
  }
  if (!unlabelled) {
    refuse("{} has {} columns, but the training file had {}, the label among them{}",
           quote_path(layout.path), layout.width, columns.size(),
           preparation.has_header ? "; with a header, they are matched by name" : "");
  }
  for (const std::size_t ignored : preparation.columns_of(ColumnKind::kIgnored)) {
    if (labelled || expects_label ||
        !holds_labels(preparation, layout, label - (ignored < label ? 1 : 0)))
      continue;
    refuse(
        "{} has one column fewer than the training file, and no names that tell whether it lacks "
        "the label or {}; give it a header, or all the columns",
        quote_path(layout.path), excerpt(columns[ignored].name));
  }
  return *unlabelled;
}

}  // namespace

std::vector<PreparedColumn> name_columns(const TableLayout& layout) {
  std::vector<PreparedColumn> columns;
  std::set<std::string> taken;
  for (std::size_t i = 0; i < layout.width; ++i) {
    const std::string full_name = layout.header.empty() ? "" : layout.header[i];
    std::string name = full_name.substr(0, kMaxNameBytes);
    if (name.empty() || name == "<<" || !is_utf8(name)) name = positional_name(i);
    while (!taken.insert(name).second) name += fmt::format("_{}", i);
    const bool is_lost = !name.starts_with(full_name);
    columns.push_back({.name = name, .full_name = is_lost ? full_name : ""});
  }
  return columns;
}

TableLayout detect_layout_like(const Preparation& preparation, const std::filesystem::path& path,
                               TableHints hints) {
  for (const PreparedColumn& column : preparation.columns) {
    hints.names.push_back(header_name(column));
  }
  for (const std::string& label : preparation.classes) {
    if (!label.empty()) hints.known_values.push_back(label);
  }
  hints.may_have_one_column =
      !hints.label_column && std::ranges::count_if(preparation.columns, is_feature) == 1;
  return detect_layout(path, hints);
}

Positions match_columns(const Preparation& preparation, const TableLayout& layout,
                        bool expects_label) {
  if (!layout.header.empty()) {
    if (std::optional<Positions> named = match_names(preparation, layout)) return *std::move(named);
  }
  return match_order(preparation, layout, expects_label);
}

void for_each_first_row(
    const TableLayout& layout,
    const std::function<void(std::span<const std::string_view>, std::size_t)>& visit) {
  std::string buffer;
  const TextChunk chunk = ChunkReader(text_of(layout), kSampleBytes).next(buffer);
  for (TableRows rows(layout, chunk); rows.next();) visit(rows.cells(), rows.line());
}

}  // namespace roundel::data

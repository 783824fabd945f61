#include "data/prepare/csv_schema.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "data/file.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

using Role = SchemaColumn::Role;

/// With its position, the name of a column that has none.
constexpr std::string_view kNameless = "column_";

std::optional<std::size_t> parse_position(std::string_view text) {
  if (text.starts_with(kNameless)) text.remove_prefix(kNameless.size());
  const std::int64_t position = parse_integer(text).value_or(-1);
  if (position < 0) return std::nullopt;
  return static_cast<std::size_t>(position);
}

/// A name wins over a position.
std::size_t resolve(const TableLayout& layout, const std::string& column, std::string_view flag) {
  if (const std::optional<std::size_t> named = layout.find(column)) {
    if (std::ranges::count(layout.header, layout.header[*named]) == 1) return *named;
    refuse("--{}: {} has several columns named {}; give a position", flag, quote_path(layout.path),
           excerpt(column));
  }
  const std::size_t position = parse_position(column).value_or(layout.width);
  if (position < layout.width) return position;
  std::string names;
  for (std::size_t i = 0; i < std::min<std::size_t>(layout.header.size(), 30); ++i) {
    names += (i == 0 ? ", named " : ", ") + excerpt(layout.header[i]);
  }
  refuse("--{}: {} has no column {}; it has columns 0 to {}{}{}", flag, quote_path(layout.path),
         excerpt(column), layout.width - 1, names.empty() ? ", and no header" : names,
         layout.header.size() > 30 ? ", ..." : "");
}

TableLayout detect_train_layout(const CsvOptions& options) {
  TableHints hints{.format = options.format, .label_column = parse_position(options.label)};
  if (hints.label_column) {
    TableLayout layout = detect_layout(options.train, hints);
    if (*hints.label_column < layout.width) return layout;
  }
  hints.names = {options.label};
  hints.label_column.reset();
  return detect_layout(options.train, hints);
}

std::vector<SchemaColumn> name_columns(const TableLayout& train) {
  std::vector<SchemaColumn> columns;
  std::set<std::string> taken;
  for (std::size_t i = 0; i < train.width; ++i) {
    std::string name = train.header.empty() ? "" : train.header[i].substr(0, 200);
    if (name.empty() || name == "<<" || !is_utf8(name)) name = fmt::format("{}{}", kNameless, i);
    while (!taken.insert(name).second) name += fmt::format("_{}", i);
    columns.push_back({.name = name, .index = i});
  }
  return columns;
}

/// By name if both files have a header, and otherwise by position.
void match_test_columns(const TableLayout& train, const TableLayout& test,
                        std::vector<SchemaColumn>& columns) {
  const bool by_name = !train.header.empty() && !test.header.empty() && train.header != test.header;
  if (!by_name && (test.filled_width > train.width || test.width < train.filled_width)) {
    refuse("{} has {} columns, but {} has {}", quote_path(test.path), test.width,
           quote_path(train.path), train.width);
  }
  std::set<std::size_t> taken;
  for (SchemaColumn& column : columns) {
    if (!by_name) {
      if (column.index < test.width) column.test_index = column.index;
      continue;
    }
    if (column.role == Role::kIgnored) continue;
    const std::string& name = train.header[column.index];
    column.test_index = test.find(name);
    if (column.test_index && !taken.insert(*column.test_index).second) {
      refuse("{} has several columns named {}, so {} must have the very same header",
             quote_path(train.path), excerpt(name), quote_path(test.path));
    }
    if (!column.test_index) {
      refuse("{} has no column {}, which {} has", quote_path(test.path), excerpt(name),
             quote_path(train.path));
    }
  }
}

}  // namespace

CsvSchema::CsvSchema(const CsvOptions& options) {
  const TableLayout train = detect_train_layout(options);
  columns = name_columns(train);
  const auto assign = [&](const std::string& name, std::string_view flag, Role role) {
    SchemaColumn& column = columns[resolve(train, name, flag)];
    if (column.role != Role::kUndecided && column.role != role) {
      refuse("--{}: another flag has given the column {} a use", flag, excerpt(column.name));
    }
    column.role = role;
    if (role == Role::kIgnored) column.remark = "as asked";
    return column.index;
  };
  const std::size_t label = assign(options.label, "label", Role::kLabel);
  for (const std::string& name : options.categorical)
    assign(name, "categorical", Role::kCategorical);
  for (const std::string& name : options.ignore) assign(name, "ignore", Role::kIgnored);
  if (!train.header.empty() && train.header[0].empty() && columns[0].role == Role::kUndecided) {
    columns[0].role = Role::kIgnored;
    columns[0].remark = "a first column without a name is taken for row numbers";
  }

  const TableHints hints{.format = options.format, .names = train.header, .label_column = label};
  const TableLayout test = detect_layout(options.test, hints);
  match_test_columns(train, test, columns);
  layouts = {train, test};
}

}  // namespace roundel::data

#include "data/prepare/csv_schema.h"

#include <algorithm>
#include <functional>

#include "core/text.h"
#include "data/encoding/column_match.h"
#include "data/refuse.h"
#include "data/table/cells.h"
#include "os/file.h"

namespace roundel::data {
namespace {

std::optional<std::size_t> parse_position(std::string_view text) {
  const std::int64_t position = parse_integer(text.substr(text.rfind('_') + 1)).value_or(-1);
  if (position < 0) return std::nullopt;
  const auto index = static_cast<std::size_t>(position);
  if (text.find('_') != std::string_view::npos && text != positional_name(index)) {
    return std::nullopt;
  }
  return index;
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

/// Calls `visit(column, flag, kind)` on each column that a flag gives a kind.
void for_each_given_kind(
    const CsvOptions& options,
    const std::function<void(const std::string&, std::string_view, ColumnKind)>& visit) {
  if (!options.like || !options.label.empty()) visit(options.label, "label", ColumnKind::kLabel);
  for (const auto& name : options.categorical) visit(name, "categorical", ColumnKind::kCategorical);
  for (const auto& name : options.numerical) visit(name, "numerical", ColumnKind::kNumerical);
  for (const auto& name : options.ignore) visit(name, "ignore", ColumnKind::kIgnored);
}

}  // namespace

CsvSchema::CsvSchema(const CsvOptions& options) {
  if (options.like) {
    take_model(options, *options.like);
    if (!options.train.empty()) add_matching_file(options.train, options);
  } else {
    read_training_header(options);
  }
  if (!options.test.empty()) add_matching_file(options.test, options);
  for (const std::string& mark : options.missing) {
    if (std::ranges::count(preparation.missing, mark) == 0) preparation.missing.push_back(mark);
  }
  preparation.keeps_order = !options.seed;
}

void CsvSchema::read_training_header(const CsvOptions& options) {
  const TableLayout& train = layouts.emplace_back(detect_train_layout(options));
  preparation = {.columns = name_columns(train),
                 .has_header = !train.header.empty(),
                 .separator = train.separator,
                 .classes = {}};
  is_settled.resize(train.width);
  reasons.resize(train.width);
  const auto settle = [&](std::size_t index, ColumnKind kind, std::string_view reason) {
    preparation.columns[index].kind = kind;
    is_settled[index] = true;
    reasons[index] = reason;
  };
  for_each_given_kind(options,
                      [&](const std::string& name, std::string_view flag, ColumnKind kind) {
                        const std::size_t index = resolve(train, name, flag);
                        if (is_settled[index] && preparation.columns[index].kind != kind) {
                          refuse("--{}: another flag has given the column {} a use", flag,
                                 excerpt(preparation.columns[index].name));
                        }
                        settle(index, kind, kind == ColumnKind::kLabel ? "" : "as asked");
                      });
  // The second is what pandas calls such a column once it has read it back.
  if (preparation.has_header && !is_settled[0] &&
      (train.header[0].empty() || train.header[0] == "Unnamed: 0")) {
    settle(0, ColumnKind::kIgnored, "a first column without a name is taken for row numbers");
  }
  positions.emplace_back();
  for (std::size_t i = 0; i < train.width; ++i) {
    positions[0].emplace_back(i);
    // A column may turn out to be a feature, so the test file must have it; unless it is only the
    // empty field after a separator that ends each row.
    if (!is_settled[i] && i < train.filled_width) {
      preparation.columns[i].kind = ColumnKind::kCategorical;
    }
  }
}

void CsvSchema::take_model(const CsvOptions& options, const Preparation& model) {
  preparation = model;
  is_settled.assign(model.columns.size(), true);
  reasons.resize(model.columns.size());
  TableLayout known;
  known.path = model.directory;
  known.width = model.columns.size();
  for (std::size_t i = 0; i < known.width; ++i) {
    if (model.has_header) known.header.push_back(model.columns[i].name);
    if (model.columns[i].kind == ColumnKind::kIgnored) reasons[i] = "as before";
  }
  for_each_given_kind(
      options, [&](const std::string& name, std::string_view flag, ColumnKind kind) {
        // Whatever the model does not know is left out in any case.
        if (kind == ColumnKind::kIgnored && !known.find(name) && !parse_position(name)) return;
        const PreparedColumn& column = model.columns[resolve(known, name, flag)];
        if (column.kind == kind) return;
        refuse("--{} {} contradicts --like: in {} that column is {}{}", flag, excerpt(name),
               quote_path(model.directory), column.kind == ColumnKind::kLabel ? "the " : "",
               name_of(column.kind));
      });
  if (options.positive && label_class(trim(*options.positive)) != label_class(model.classes[1])) {
    refuse("--positive {} contradicts --like: in {} the label that counts as 1 is {}",
           excerpt(*options.positive), quote_path(model.directory), excerpt(model.classes[1]));
  }
}

void CsvSchema::add_matching_file(const std::filesystem::path& path, const CsvOptions& options) {
  const std::size_t label = preparation.label_column();
  const TableLayout& layout = layouts.emplace_back(
      detect_layout_like(preparation, path, {.format = options.format, .label_column = label}));
  if (positions.emplace_back(match_columns(preparation, layout, true))[label]) return;
  refuse("{} has no column for the label {}; rows without labels are for `roundel predict`{}",
         quote_path(path), excerpt(preparation.columns[label].name),
         layouts.size() > 1 ? ", and without --test a share of the training file is held out" : "");
}

}  // namespace roundel::data

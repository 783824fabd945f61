#include "data/table/layout.h"

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

#include "core/text.h"
#include "data/refuse.h"
#include "data/table/header.h"
#include "data/table/names.h"
#include "data/table/sample.h"
#include "os/file.h"

namespace roundel::data {
namespace {

/// Takes Excel's `sep=;` off the text.
std::optional<char> take_declared_separator(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  const std::size_t at = line.starts_with('"') ? 5 : 4;
  if (line.size() <= at || lower_case(line.substr(at - 4, 4)) != "sep=" ||
      line.find_first_not_of("\",;\t\r", at + 1) != std::string_view::npos) {
    return std::nullopt;
  }
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line[at];
}

/// Whether `other`, of a rarer separator, explains the rows better.
bool is_better(const Sample& other, const Sample& best, const TableHints& hints) {
  if (9 * other.agreeing > 10 * best.agreeing) return true;
  if (other.agreeing == 0 || 10 * other.agreeing < 9 * best.agreeing) return false;
  // On a tie the commas are decimal ones, or those of prose.
  return hints.holds_prose ? other.agreeing >= best.agreeing : other.width >= best.width;
}

/// Whether the separator is no more than the punctuation of a column of texts.
bool is_punctuation(const Sample& sample, const TableHints& hints) {
  const auto is_whole = [&](const SampleRow& row) { return row.cells.size() == sample.width; };
  const auto first = std::ranges::find_if(sample.rows, is_whole);
  if (sample.width == 1) return true;
  const auto rows = static_cast<std::size_t>(sample.rows.end() - first);
  if (std::cmp_greater(first - sample.rows.begin(), std::min(kMaxTitleRows, rows))) return true;
  if (2 * sample.agreeing <= rows) return true;

  const std::vector<ColumnProfile> columns =
      sample.profile(sample.rows.size() - rows + (rows > 2 ? 1 : 0), sample.width, {});
  const bool has_numbers = std::ranges::any_of(columns, [&](const ColumnProfile& column) {
    return column.holds_numbers() && 2 * column.values() >= rows;
  });
  if (has_numbers && 10 * sample.agreeing >= 8 * rows) return false;
  if (20 * sample.agreeing < 19 * rows) return true;
  const auto spaced = std::ranges::count_if(sample.rows, &SampleRow::is_spaced);
  return hints.holds_prose && std::cmp_greater(2 * spaced, sample.agreeing);
}

std::size_t names_in(const Sample& sample, const TableHints& hints) {
  return find_naming_row(sample, hints).value_or(NamingRow()).names;
}

using Sampler = std::function<Sample(char)>;

/// The header's names decide the separator. Without them, it is the one under which most rows have
/// the same number of fields.
Sample best_sample(const Sampler& sample_with, const TableHints& hints) {
  Sample best = sample_with(',');
  std::size_t names = names_in(best, hints);
  const auto consider = [&](Sample other) {
    const std::size_t other_names = names_in(other, hints);
    if (other_names < names || (other_names == names && !is_better(other, best, hints))) return;
    best = std::move(other);
    names = other_names;
  };
  for (const char separator : {';', '|', '\t'}) consider(sample_with(separator));
  const auto explains_half = [](const Sample& sample) {
    return sample.agreeing > 0 && 2 * sample.agreeing >= sample.rows.size();
  };
  if (hints.holds_prose || names > 0 || explains_half(best)) return best;
  if (Sample spaced = sample_with(' '); explains_half(spaced)) consider(std::move(spaced));
  return best;
}

/// Whether the header is one name, under which every separator is part of the text.
bool has_lone_name(const Sample& lines, const Sample& split, const TableHints& hints) {
  const std::optional<NamingRow> naming = find_naming_row(lines, hints);
  if (!naming) return false;
  const auto row = std::ranges::find(split.rows, lines.rows[naming->row].line, &SampleRow::line);
  return row != split.rows.end() && row->cells.size() == 1;
}

Sample take_sample(const std::filesystem::path& path, const TableHints& hints) {
  const std::string top = read_top(path, hints.format.encoding);
  std::string_view text = top;
  if (text.starts_with("{\"") && !hints.format.separator && !hints.format.has_header) {
    refuse("{} is JSON, not a table; save it as CSV", quote_path(path));
  }
  const std::optional<char> declared = take_declared_separator(text);
  const Sampler sample_with = [&](char separator) {
    return Sample(text, {.separator = separator, .quoting = hints.format.quoting}, path,
                  declared ? 2 : 1);
  };
  const std::optional<char> given = hints.format.separator ? hints.format.separator : declared;
  Sample best = given ? sample_with(*given) : best_sample(sample_with, hints);
  if (!hints.may_have_one_column || names_in(best, hints) > 0) return best;
  Sample lines = sample_with(kNoSeparator);
  const bool is_one_column = best.width == 1 || has_lone_name(lines, best, hints) ||
                             (!given && is_punctuation(best, hints));
  return is_one_column ? lines : best;
}

/// A row of several lines shows nothing, since stray quotes may have made it.
bool uses_quotes(std::span<const SampleRow> rows) {
  const auto is_quoted = [](const SampleRow& row) {
    return row.has_quotes && row.line == row.last_line;
  };
  const auto hides_a_mark = [&](const SampleRow& row) {
    return is_quoted(row) && std::ranges::any_of(row.cells, [](const std::string& cell) {
             return cell.find_first_of(",;\t|\"") != std::string::npos;
           });
  };
  return std::ranges::any_of(rows, hides_a_mark) ||
         std::cmp_greater(2 * std::ranges::count_if(rows, is_quoted), rows.size());
}

void take_header(const SampleRow& row, TableLayout& layout) {
  layout.header = row.cells;
  layout.header.resize(std::max(row.reach(), std::min(row.cells.size(), layout.filled_width)));
  layout.width = layout.header.size();
  if (layout.width < layout.filled_width) {
    refuse(
        "{}, line {}: the header has {} fields, but the rows have {}; put quotes around a text "
        "that holds {}, or name every column",
        quote_path(layout.path), row.line, layout.width, layout.filled_width,
        quote({&layout.separator, 1}));
  }
}

}  // namespace

std::optional<std::size_t> TableLayout::find(std::string_view name) const {
  auto found = std::ranges::find(header, name);
  if (found == header.end()) found = std::ranges::find(header, lower_case(name), lower_case);
  if (const std::string key = found == header.end() ? key_of(name) : "";
      !key.empty() && std::ranges::count(header, key, key_of) == 1) {
    found = std::ranges::find(header, key, key_of);
  }
  if (found == header.end()) return std::nullopt;
  return static_cast<std::size_t>(found - header.begin());
}

std::string TableLayout::describe() const {
  std::string text = separator == kNoSeparator
                         ? "1 column"
                         : fmt::format("{} columns separated by {}", width,
                                       separator == '\t' ? "tabs" : quote({&separator, 1}));
  text += header.empty() ? ", no header" : ", a header";
  if (title_rows > 0) {
    text += fmt::format(", {} title line{} skipped", title_rows, title_rows == 1 ? "" : "s");
  }
  return text;
}

TableLayout detect_layout(const std::filesystem::path& path, const TableHints& hints) {
  const Sample sample = take_sample(path, hints);
  if (sample.rows.size() < 2 && !sample.failure.empty()) refuse("{}", sample.failure);
  if (sample.rows.empty()) refuse("{} is empty: it has no rows", quote_path(path));
  if (sample.width < 2 && !hints.may_have_one_column) {
    refuse("{}, line {}: there is only one column; give the right --separator", quote_path(path),
           sample.rows[0].line);
  }
  if (sample.filled_width > kMaxColumns) {
    refuse("{} has {} columns, more than the limit of {}", quote_path(path), sample.filled_width,
           kMaxColumns);
  }

  const Top top = detect_top(sample, hints, path);
  const std::span<const SampleRow> data = std::span(sample.rows).subspan(top.first_data);
  const bool is_below_header = top.header && top.first_data > *top.header;
  TableLayout layout;
  layout.path = path;
  layout.encoding = hints.format.encoding;
  layout.separator = sample.separator;
  layout.quoting = hints.format.quoting;
  layout.width = sample.width;
  layout.title_rows = std::min(top.first_data, top.header.value_or(top.first_data));
  if (is_below_header) {
    layout.first_line = sample.rows[*top.header].last_line + 1;
  } else if (sample.width > 1) {
    layout.first_line = data.front().line;
  }
  // Rows of another width are left to the reader, which names their line.
  layout.filled_width = 1;
  std::size_t spaced = 0;
  for (const SampleRow& row : data) {
    if (row.cells.size() == sample.width) {
      layout.filled_width = std::max(layout.filled_width, row.reach());
    }
    spaced += row.is_spaced ? 1 : 0;
  }
  layout.uses_quotes = uses_quotes(data);
  layout.is_spaced = 2 * spaced > data.size();
  std::span<const std::string> header;
  if (top.header) {
    header = sample.rows[*top.header].cells;
    take_header(sample.rows[*top.header], layout);
    layout.filled_width = std::max(layout.filled_width, sample.rows[*top.header].reach());
  }
  layout.profiles = sample.profile(top.first_data, layout.width, header);
  return layout;
}

}  // namespace roundel::data

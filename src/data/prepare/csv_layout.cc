#include "data/prepare/csv_layout.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "core/text.h"
#include "data/feature_spec.h"
#include "data/prepare/cells.h"
#include "data/prepare/csv_records.h"
#include "data/prepare/text_input.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

constexpr std::size_t kSampleRows = 200;
constexpr std::size_t kSampleBytes = std::size_t{1} << 20;
constexpr std::size_t kMaxTitleRows = 50;

struct Row {
  std::vector<std::string> cells;
  std::size_t line;

  [[nodiscard]] std::string_view cell(std::size_t column) const {
    return column < cells.size() ? std::string_view(cells[column]) : "";
  }
  [[nodiscard]] std::size_t filled() const {
    return cells.size() - static_cast<std::size_t>(std::ranges::count(cells, ""));
  }
};

/// The first rows under one separator.
struct Sample {
  Sample(std::string_view text, char mark, const std::filesystem::path& path) : separator(mark) {
    CsvRecords records(text, mark, path);
    try {
      while (rows.size() < kSampleRows && records.next()) {
        Row& row = rows.emplace_back(Row{.cells = {}, .line = records.line()});
        for (const std::string_view field : records.fields()) row.cells.push_back(to_utf8(field));
      }
    } catch (const UsageError& error) {
      // The separator may be wrong, or the sample may end within quotes.
      failure = error.what();
    }
    std::map<std::size_t, std::size_t> rows_of_width;
    for (const Row& row : rows) ++rows_of_width[row.cells.size()];
    for (const auto& [fields, count] : rows_of_width) {
      if (fields < 2 || count < agreeing) continue;
      width = fields;
      agreeing = count;
    }
  }

  char separator;
  std::vector<Row> rows;
  std::string failure;
  /// The commonest number of fields above 1, and how many rows have it.
  std::size_t width = 1;
  std::size_t agreeing = 0;
};

/// Takes the separator under which most rows agree; among near equals, that with most columns.
Sample take_sample(const std::filesystem::path& path, std::optional<char> separator) {
  std::string buffer;
  const std::string_view text = ChunkReader(path, cut_at_last_line, kSampleBytes).next(buffer).text;
  Sample best(text, separator.value_or(','), path);
  if (!separator) {
    for (const char mark : {';', '\t', '|'}) {
      Sample other(text, mark, path);
      const bool is_near = other.agreeing > 0 && 10 * other.agreeing >= 9 * best.agreeing;
      // On a tie the commas are decimal ones.
      if (9 * other.agreeing > 10 * best.agreeing || (is_near && other.width >= best.width)) {
        best = std::move(other);
      }
    }
    if (2 * best.agreeing < best.rows.size() || best.rows.empty()) {
      Sample spaced(text, ' ', path);
      if (spaced.agreeing > best.agreeing && 2 * spaced.agreeing >= spaced.rows.size()) {
        best = std::move(spaced);
      }
    }
  }
  if (best.rows.size() < 2 && !best.failure.empty()) refuse("{}", best.failure);
  if (best.rows.empty()) refuse("{} has no rows", quote_path(path));
  return best;
}

bool equal_in_any_case(std::string_view left, std::string_view right) {
  return lower_case(left) == lower_case(right);
}

/// Tells titles, the header and data apart.
class RowJudge {
 public:
  RowJudge(const Sample& sample, std::size_t label)
      : rows_(sample.rows), width_(sample.width), label_(label) {}

  /// Whether another row has this row's label, spelled alike: a column named "y" may hold 1s. A
  /// copy of the row, such as a repeated header, does not count.
  [[nodiscard]] bool label_recurs(std::size_t row) const {
    const std::string_view label = rows_[row].cell(label_);
    return !label.empty() && std::ranges::any_of(below(row), [&](const Row& other) {
      return other.cells != rows_[row].cells && other.cell(label_) == label;
    });
  }

  [[nodiscard]] bool is_header(std::size_t row) const {
    const Row& candidate = rows_[row];
    if (is_numbering(candidate)) return true;
    // Above the columns of numbers.
    std::size_t words = 0;
    std::size_t numbers = 0;
    for (std::size_t column = 0; column < width_; ++column) {
      const std::string_view cell = candidate.cell(column);
      if (is_missing_number(cell) || !holds_numbers(row, column)) continue;
      ++(is_number(cell) ? numbers : words);
    }
    if (label_recurs(row)) return words >= 2 && numbers == 0;
    if (words + numbers > 0) return words > 0;
    std::set<std::string> labels;
    for (const Row& other : below(row)) labels.insert(label_class(other.cell(label_)));
    return labels.size() >= 2 && !candidate.cell(label_).empty();
  }

  /// Above a header, any sparse row is a title.
  [[nodiscard]] bool may_be_title(std::size_t row) const {
    const Row& candidate = rows_[row];
    const bool is_comment = candidate.cell(0).starts_with('#') && candidate.cells.size() != width_;
    const bool is_short = candidate.cells.size() < width_ && is_whole_header(row + 1);
    return is_comment || ((is_short || 2 * candidate.filled() <= width_) && !label_recurs(row));
  }

  /// Above data it must not look like a damaged row, which would then be lost.
  [[nodiscard]] bool is_surely_title(std::size_t row) const {
    const Row& candidate = rows_[row];
    if (!may_be_title(row)) return false;
    if (candidate.cell(0).starts_with('#')) return true;
    return std::ranges::none_of(candidate.cells, is_number) &&
           (candidate.filled() == 1 || candidate.cells.size() < width_);
  }

 private:
  [[nodiscard]] std::span<const Row> below(std::size_t row) const {
    return std::span(rows_).subspan(row + 1);
  }

  [[nodiscard]] bool is_whole_header(std::size_t row) const {
    return row < rows_.size() && rows_[row].filled() == width_ && is_header(row);
  }

  /// The header that pandas gives to columns without names.
  [[nodiscard]] bool is_numbering(const Row& row) const {
    const std::size_t first = row.cell(0).empty() ? 1 : 0;
    for (std::size_t column = first; column < width_; ++column) {
      if (row.cell(column) != std::to_string(column - first)) return false;
    }
    return width_ - first >= 3 && (label_ >= first + 2 || width_ - first >= 5);
  }

  [[nodiscard]] bool holds_numbers(std::size_t row, std::size_t column) const {
    std::size_t present = 0;
    std::size_t numbers = 0;
    for (const Row& other : below(row)) {
      if (is_missing_number(other.cell(column)) || other.cells == rows_[row].cells) continue;
      ++present;
      numbers += is_number(other.cell(column)) ? 1 : 0;
    }
    return numbers > 0 && 10 * numbers >= 9 * present;
  }

  const std::vector<Row>& rows_;
  std::size_t width_;
  std::size_t label_;
};

std::optional<std::size_t> find_row_naming(const Sample& sample, std::string_view label) {
  for (std::size_t row = 0; row < std::min(sample.rows.size(), kMaxTitleRows + 1); ++row) {
    const Row& candidate = sample.rows[row];
    if (2 * candidate.filled() <= sample.width) continue;
    for (std::size_t column = 0; column < candidate.cells.size(); ++column) {
      if (!equal_in_any_case(candidate.cells[column], label)) continue;
      const RowJudge judge(sample, column);
      if ((!is_number(label) && !judge.label_recurs(row)) || judge.is_header(row)) return row;
    }
  }
  return std::nullopt;
}

struct Top {
  std::size_t title_rows = 0;
  bool has_header = false;
};

Top judge_top(const Sample& sample, const CsvHints& hints) {
  if (hints.label_name && hints.has_header != false) {
    if (const std::optional<std::size_t> row = find_row_naming(sample, *hints.label_name)) {
      return {.title_rows = *row, .has_header = true};
    }
  }
  const RowJudge judge(sample, hints.label_column.value_or(sample.width - 1));
  const std::size_t limit = std::min(sample.rows.size() - 1, kMaxTitleRows);
  std::size_t row = 0;
  while (row < limit && judge.may_be_title(row)) ++row;
  if (hints.has_header ? *hints.has_header : judge.is_header(row)) {
    return {.title_rows = row, .has_header = true};
  }
  row = 0;
  while (row < limit && judge.is_surely_title(row)) ++row;
  return {.title_rows = row};
}

CsvLayout lay_out(const std::filesystem::path& path, const Sample& sample, Top top) {
  const std::span<const Row> rows = std::span(sample.rows).subspan(top.title_rows);
  CsvLayout layout{.path = path,
                   .separator = sample.separator,
                   .width = sample.width,
                   .filled_width = sample.width,
                   .title_rows = top.title_rows,
                   .first_line = rows[0].line + (top.has_header ? 1 : 0)};
  const auto is_empty = [&](const Row& row) { return row.cell(layout.filled_width - 1).empty(); };
  while (layout.filled_width > 1 && std::ranges::all_of(rows, is_empty)) --layout.filled_width;
  if (!top.has_header) return layout;

  layout.header = rows[0].cells;
  while (layout.header.size() > layout.filled_width && layout.header.back().empty()) {
    layout.header.pop_back();
  }
  if (layout.header.size() < layout.filled_width || layout.header.size() > layout.width) {
    refuse("{}, line {}: the header has {} fields, but the rows have {}", quote_path(path),
           rows[0].line, layout.header.size(), layout.width);
  }
  layout.width = layout.header.size();
  return layout;
}

}  // namespace

std::optional<std::size_t> CsvLayout::find(std::string_view name) const {
  auto found = std::ranges::find(header, name);
  if (found == header.end()) {
    found = std::ranges::find_if(header, [&](auto& own) { return equal_in_any_case(own, name); });
  }
  if (found == header.end()) return std::nullopt;
  return static_cast<std::size_t>(found - header.begin());
}

std::string CsvLayout::describe() const {
  std::string text = fmt::format("{} columns separated by {}, {}", width,
                                 separator == '\t' ? "tabs" : quote({&separator, 1}),
                                 header.empty() ? "no header" : "a header");
  if (title_rows > 0) {
    text += fmt::format(", {} title line{} skipped", title_rows, title_rows == 1 ? "" : "s");
  }
  return text;
}

CsvLayout detect_layout(const std::filesystem::path& path, const CsvHints& hints) {
  const Sample sample = take_sample(path, hints.separator);
  if (sample.width < 2) {
    refuse("{}, line {}: there is only one column; give the right --separator", quote_path(path),
           sample.rows[0].line);
  }
  if (sample.width > kMaxFeatures) {
    refuse("{} has {} columns, more than the limit of {}", quote_path(path), sample.width,
           kMaxFeatures);
  }
  return lay_out(path, sample, judge_top(sample, hints));
}

CsvLayout detect_layout_of_numbers(const std::filesystem::path& path, std::size_t width) {
  const Sample sample = take_sample(path, width == 1 ? std::optional(',') : std::nullopt);
  const auto holds_value = [](std::string_view cell) {
    return is_number(cell) || equal_in_any_case(cell, "true") || equal_in_any_case(cell, "false");
  };
  std::size_t row = 0;
  while (row + 1 < std::min(sample.rows.size(), kMaxTitleRows) &&
         std::ranges::none_of(sample.rows[row].cells, holds_value) &&
         !is_missing(sample.rows[row].cell(0))) {
    ++row;
  }
  return {.path = path,
          .separator = sample.separator,
          .width = width,
          .filled_width = width,
          .title_rows = row,
          .first_line = sample.rows[row].line};
}

}  // namespace roundel::data

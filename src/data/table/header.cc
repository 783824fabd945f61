#include "data/table/header.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "core/text.h"
#include "data/refuse.h"
#include "data/table/cells.h"
#include "data/table/names.h"
#include "os/file.h"

namespace roundel::data {
namespace {

using Profiles = std::vector<ColumnProfile>;

/// In a file of one column nothing but their place sets titles apart from texts.
constexpr std::size_t kSureTitleRows = 2;
constexpr std::size_t kPossibleTitleRows = 10;

std::string singular(std::string word) {
  if (word.size() > 2 && word.ends_with('s')) word.pop_back();
  return word;
}

/// Short, and no sentence or number.
bool could_be_name(std::string_view cell) {
  return cell.size() <= 80 && std::ranges::count(cell, ' ') < 4 && !is_number(cell) &&
         cell.find_first_of("\n!") == std::string_view::npos && !cell.ends_with('.');
}

/// Such as review_text or reviewText, which nobody writes in a sentence.
bool is_identifier(std::string_view cell) {
  return cell.find_first_of(" @#-'") == std::string_view::npos && !is_code(cell) &&
         words_of(cell).size() > 1;
}

class TopRows {
 public:
  TopRows(const Sample& sample, const TableHints& hints)
      : sample_(sample),
        rows_(sample.rows),
        hints_(hints),
        known_(hints.known_values.begin(), hints.known_values.end()) {
    for (const std::string& name : hints.names) expected_.insert(key_of(name));
    for (const std::string& word : hints.usual_words) usual_.insert(singular(word));
    expected_.erase("");
  }

  [[nodiscard]] std::optional<NamingRow> find_naming_row() const {
    std::optional<NamingRow> best;
    for (std::size_t row = 0; row < std::min(rows_.size(), kMaxTitleRows + 1); ++row) {
      const std::size_t names = count_names(row);
      if (names > (best ? best->names : 0)) best = {.row = row, .names = names};
    }
    return best;
  }

  [[nodiscard]] Answer is_header(std::size_t row) const {
    const SampleRow& candidate = rows_[row];
    if (is_numbering(candidate)) return Answer::kYes;
    const Profiles columns = below(row);
    // Above the columns of numbers.
    std::size_t words = 0;
    std::size_t numbers = 0;
    for (std::size_t i = 0; i < columns.size(); ++i) {
      if (is_missing_number(candidate.cell(i)) || !columns[i].holds_numbers()) continue;
      ++(is_number(candidate.cell(i)) ? numbers : words);
    }
    const auto answer = [](bool yes) { return yes ? Answer::kYes : Answer::kNo; };
    if (has_label(row, columns)) return answer(words >= 2 && numbers == 0);
    if (words + numbers > 0) return answer(words > 0);
    if (shares_a_word(row, columns)) return Answer::kNo;
    if (const auto label = hints_.label_column; label && *label < columns.size()) {
      std::set<std::string> classes;
      for (const auto& entry : columns[*label].counts()) classes.insert(label_class(entry.first));
      classes.erase("");
      const std::string own = label_class(candidate.cell(*label));
      if (own.empty() || classes.contains(own)) return Answer::kNo;
      if (classes.size() >= 2) return Answer::kYes;
    }
    if (!std::ranges::all_of(candidate.cells, could_be_name)) return Answer::kNo;
    std::size_t signs = 0;
    for (std::size_t i = 0; i < columns.size(); ++i) {
      signs += signs_of_a_name(candidate.cell(i), columns[i]);
    }
    return signs == 1 ? Answer::kPerhaps : answer(signs > 1);
  }

  /// Above a header, any sparse row is a title.
  [[nodiscard]] bool may_be_title(std::size_t row) const {
    const SampleRow& candidate = rows_[row];
    const std::size_t width = sample_.width;
    if (width == 1) return false;
    if (candidate.cell(0).starts_with('#') && candidate.cells.size() != width) return true;
    const bool is_short = candidate.cells.size() < width && row + 1 < rows_.size() &&
                          rows_[row + 1].filled() == width && is_header(row + 1) == Answer::kYes;
    return (is_short || 2 * candidate.filled() <= sample_.filled_width) && !is_data(row);
  }

  /// Above data it must not look like a damaged row, which would then be lost.
  [[nodiscard]] bool is_surely_title(std::size_t row) const {
    const SampleRow& candidate = rows_[row];
    if (!may_be_title(row)) return false;
    if (candidate.cell(0).starts_with('#')) return true;
    if (std::ranges::any_of(candidate.cells, is_number)) return false;
    if (candidate.cells.size() < sample_.width) return true;
    // A spreadsheet pads a title to the table's width. In a column of texts it could be one of
    // them.
    return candidate.reach() == 1 &&
           (!hints_.holds_prose || is_followed_by_gap(row) || !below(row)[0].holds_prose());
  }

  [[nodiscard]] bool is_followed_by_gap(std::size_t row) const {
    return row + 1 < rows_.size() && rows_[row + 1].line > rows_[row].last_line + 1;
  }

  [[nodiscard]] bool is_data(std::size_t row) const {
    const Profiles columns = below(row);
    return has_label(row, columns) || shares_a_word(row, columns);
  }

 private:
  [[nodiscard]] Profiles below(std::size_t row) const {
    return sample_.profile(row + 1, sample_.width, rows_[row].cells);
  }

  [[nodiscard]] bool is_usual(const std::string& word) const {
    return usual_.contains(singular(word));
  }

  [[nodiscard]] bool is_expected(std::string_view cell) const {
    return !expected_.empty() && expected_.contains(key_of(cell));
  }

  /// "text", "Review Text" or "complaint_text", but not "bad review".
  [[nodiscard]] bool is_usual_name(std::string_view cell) const {
    if (usual_.empty() || !could_be_name(cell) || is_code(cell)) return false;
    const std::vector<std::string> words = words_of(cell);
    const auto usual = static_cast<std::size_t>(
        std::ranges::count_if(words, [&](const std::string& word) { return is_usual(word); }));
    return is_usual(key_of(cell)) || (usual > 0 && (usual == words.size() || is_identifier(cell)));
  }

  [[nodiscard]] bool is_too_sparse(const SampleRow& row) const {
    if (sample_.separator != kNoSeparator && row.cells.size() == 1) return true;
    return 2 * row.filled() < sample_.filled_width + (sample_.filled_width > 2 ? 1 : 0);
  }

  /// 0 unless the names make this row the header.
  [[nodiscard]] std::size_t count_names(std::size_t row) const {
    const SampleRow& candidate = rows_[row];
    const auto is_name = [&](std::string_view cell) {
      return is_expected(cell) || is_usual_name(cell);
    };
    if (std::ranges::none_of(candidate.cells, is_name)) return 0;
    if (is_too_sparse(candidate)) return 0;

    // A class may be called "question" too, but then it comes again further down.
    const Profiles columns = sample_.profile(row + 1, candidate.cells.size(), candidate.cells);
    std::size_t names = 0;
    bool has_expected = false;
    bool has_value = false;
    for (std::size_t i = 0; i < columns.size(); ++i) {
      const std::string& cell = candidate.cells[i];
      const bool is_value = columns[i].holds(cell) || known_.contains(cell) || is_number(cell);
      names += is_name(cell) && !is_value ? 1 : 0;
      has_expected = has_expected || (is_expected(cell) && !is_value);
      has_value = has_value || (is_value && !is_name(cell));
    }
    if (names == 0) {
      const bool has_name =
          std::ranges::any_of(candidate.cells, [&](auto& c) { return is_expected(c); });
      return has_name && is_header(row) == Answer::kYes ? 1 : 0;
    }
    if (names > 1 || (has_expected && sample_.width > 1)) return names;
    return !has_value && is_header_by_one_word(row) ? 1 : 0;
  }

  /// One usual word makes no header of a row with rows of its own shape above it.
  [[nodiscard]] bool is_header_by_one_word(std::size_t row) const {
    const SampleRow& candidate = rows_[row];
    if (!std::ranges::all_of(candidate.cells, could_be_name)) return false;
    if (sample_.width == 1) return row <= kPossibleTitleRows;
    const auto is_full = [&](const SampleRow& above) {
      return above.filled() >= candidate.filled();
    };
    return std::ranges::none_of(std::span(rows_).first(row), is_full) ||
           (row <= kSureTitleRows && is_header(row) == Answer::kYes);
  }

  /// Spelled as in another row: a column named "y" may hold 1s.
  [[nodiscard]] bool has_label(std::size_t row, const Profiles& columns) const {
    const SampleRow& candidate = rows_[row];
    if (const auto label = hints_.label_column; label && *label < columns.size()) {
      return columns[*label].holds(candidate.cell(*label));
    }
    for (std::size_t i = 0; i < columns.size(); ++i) {
      const bool has_two_values = columns[i].counts().size() <= 2 && columns[i].repeats();
      if (has_two_values && columns[i].holds(candidate.cell(i))) return true;
    }
    return std::ranges::any_of(candidate.cells, [&](auto& cell) { return known_.contains(cell); });
  }

  /// Whether a cell other than a number comes again in its column.
  [[nodiscard]] bool shares_a_word(std::size_t row, const Profiles& columns) const {
    for (std::size_t i = 0; i < columns.size(); ++i) {
      const std::string_view cell = rows_[row].cell(i);
      if (columns[i].holds(cell) && !is_number(cell)) return true;
    }
    return false;
  }

  /// In how many ways a cell is unlike the column below it, which does not hold it.
  [[nodiscard]] std::size_t signs_of_a_name(std::string_view cell,
                                            const ColumnProfile& column) const {
    if (is_missing_number(cell) || column.values() < 2) return 0;
    const std::vector<std::string> words = words_of(cell);
    const bool is_one_word = cell.find(' ') == std::string_view::npos;
    const auto is_known = [&](const auto& entry) { return known_.contains(entry.first); };
    const bool holds_classes =
        !column.counts().empty() && std::ranges::all_of(column.counts(), is_known);
    std::size_t signs = 0;
    if (holds_classes || column.repeats()) ++signs;
    if (column.holds_codes() && !is_code(cell)) signs += column.values() >= 5 ? 2 : 1;
    if (column.holds_prose() && is_one_word) signs += is_identifier(cell) ? 2 : 1;
    if (words.size() <= 3 && !is_code(cell) && !words.empty() && is_usual(words.back())) ++signs;
    return signs;
  }

  /// The header that pandas gives to columns without names.
  [[nodiscard]] bool is_numbering(const SampleRow& row) const {
    const std::size_t first = row.cell(0).empty() ? 1 : 0;
    const std::size_t count = sample_.width - first;
    for (std::size_t i = 0; i < count; ++i) {
      if (row.cell(first + i) != std::to_string(i)) return false;
    }
    if (!expected_.empty() && !is_expected(row.cells.back()) && !hints_.holds_prose) return false;
    if (count >= 5 || (count >= 3 && hints_.label_column >= first + 2)) return true;
    // In a narrow table, only above a column that has no numbers.
    const Profiles columns = sample_.profile(1, sample_.width, row.cells);
    return count > 0 && std::ranges::any_of(std::span(columns).subspan(first), [](auto& column) {
             return column.values() >= 2 && std::ranges::none_of(column.counts(), [](auto& entry) {
                      return is_number(entry.first);
                    });
           });
  }

  const Sample& sample_;
  const std::vector<SampleRow>& rows_;
  const TableHints& hints_;
  std::set<std::string, std::less<>> known_;
  std::set<std::string> expected_;
  std::set<std::string> usual_;
};

[[noreturn]] void refuse_as_unclear(const SampleRow& row, const TableHints& hints,
                                    const std::filesystem::path& path) {
  std::string cells;
  for (const std::string& cell : row.cells) cells += (cells.empty() ? "" : ", ") + cell;
  refuse("{}, line {}: cannot tell whether {} is the header or data; give {}", quote_path(path),
         row.line, excerpt(cells),
         hints.has_boolean_header_flag ? "--header or --no-header" : "--header yes or --header no");
}

}  // namespace

std::optional<NamingRow> find_naming_row(const Sample& sample, const TableHints& hints) {
  if (hints.format.has_header == false) return std::nullopt;
  return TopRows(sample, hints).find_naming_row();
}

Top detect_top(const Sample& sample, const TableHints& hints, const std::filesystem::path& path) {
  const TopRows top(sample, hints);
  const std::optional<bool> has_header = hints.format.has_header;
  if (const std::optional<NamingRow> naming = find_naming_row(sample, hints)) {
    const std::size_t header = naming->row;
    if (sample.width == 1 && header > kSureTitleRows && !has_header &&
        !top.is_followed_by_gap(header - 1)) {
      refuse_as_unclear(sample.rows[header], hints, path);
    }
    for (std::size_t row = 0; row < header && sample.width > 1; ++row) {
      const bool is_full = sample.rows[row].filled() >= sample.rows[header].filled();
      if (is_full && top.is_data(row)) return {.header = header, .first_data = row};
    }
    return {.header = header, .first_data = header + 1};
  }

  const std::size_t limit = std::min(sample.rows.size() - 1, kMaxTitleRows);
  std::size_t row = 0;
  if (has_header != false) {
    while (row < limit && top.may_be_title(row)) ++row;
    const Answer answer = has_header ? Answer::kYes : top.is_header(row);
    if (answer == Answer::kPerhaps) refuse_as_unclear(sample.rows[row], hints, path);
    if (answer == Answer::kYes) return {.header = row, .first_data = row + 1};
  }
  // Texts may lack their labels, so --no-header is the way to keep every row of theirs.
  if (has_header == false && hints.holds_prose) return {};
  for (row = 0; row < limit && top.is_surely_title(row);) ++row;
  return {.first_data = row};
}

}  // namespace roundel::data

#include "data/table/records.h"

#include <algorithm>
#include <array>

#include "core/text.h"
#include "data/refuse.h"
#include "data/table/cells.h"
#include "data/table/chunks.h"
#include "os/file.h"

namespace roundel::data {
namespace {

using Outcome = Fields::Outcome;

constexpr std::size_t kNowhere = std::string_view::npos;

/// Whether fields are a row like the table's first ones.
Answer is_row(const Fields& fields, const Dialect& dialect) {
  if (!fields.fill(dialect.width)) return Answer::kNo;
  Answer answer = Answer::kPerhaps;
  for (std::size_t column = 0; column < dialect.profiles.size(); ++column) {
    const ColumnProfile& profile = dialect.profiles[column];
    const std::string_view cell = trim(fields.values()[column]);
    if (profile.holds_numbers()) {
      if (is_number(cell)) {
        answer = Answer::kYes;
      } else if (!is_missing_number(cell) || (cell.empty() && !profile.has_gaps())) {
        return Answer::kNo;
      }
    } else if (profile.repeats() && profile.holds(cell)) {
      answer = Answer::kYes;
    }
  }
  return answer;
}

/// Whether a record of several lines is really several rows, between two stray quotes.
Answer is_several_rows(std::string_view record, const Dialect& dialect) {
  std::array<std::size_t, 3> counts{};
  Fields fields(dialect.separator);
  for (std::size_t at = 0; at < record.size();) {
    const std::string_view line = record.substr(at, record.find('\n', at) - at);
    at += line.size() + 1;
    if (dialect.width > 1 && trim(line).empty()) continue;
    Answer best = Answer::kNo;
    for (const Quoting quoting : {Quoting::kBackslash, Quoting::kPartial, Quoting::kNone}) {
      if (trim(line).empty() || fields.split(line, quoting) != Outcome::kWhole) continue;
      best = std::max(best, is_row(fields, dialect));
    }
    ++counts[static_cast<std::size_t>(best)];
  }
  const auto [unlike, unclear, alike] = counts;
  const std::size_t lines = unlike + unclear + alike;
  if (10 * unlike > lines) return Answer::kNo;
  const bool has_backslash = record.find("\\\"") != kNowhere;
  const bool is_written_with_quotes =
      dialect.uses_quotes || (record.find("\"\"") != kNowhere && !has_backslash);
  if (is_written_with_quotes && lines < 3 && !has_backslash) return Answer::kNo;
  if (alike > unclear && dialect.width > 1) return Answer::kYes;
  // Only the number of fields speaks for it. Prose has commas, and so may have that by chance.
  if (is_written_with_quotes) {
    return dialect.width == 1 || lines < 6 ? Answer::kNo : Answer::kPerhaps;
  }
  const bool is_by_chance = dialect.width == 1 || dialect.separator == ',';
  return is_by_chance && lines < 3 ? Answer::kNo : Answer::kPerhaps;
}

enum class Verdict : std::uint8_t {
  kRead,
  /// Only if more text may follow.
  kIncomplete,
  kAmbiguous,
  /// The first reading that was tried says why.
  kMalformed,
};

std::size_t most_fields(const Dialect& dialect) {
  return dialect.width == 0 ? kMaxFields : dialect.width;
}

bool fits(const Fields& fields, const Dialect& dialect) {
  return dialect.width == 0 || fields.fill(dialect.width);
}

/// Nothing if no way of quoting makes the record a row of the table.
std::optional<Verdict> read_quoted(std::string_view text, const Dialect& dialect, bool may_continue,
                                   Fields& fields) {
  for (const Quoting quoting : {Quoting::kDoubled, Quoting::kBackslash, Quoting::kPartial}) {
    const Outcome outcome = fields.split(text, quoting, most_fields(dialect));
    if (outcome == Outcome::kUnclosed && may_continue) return Verdict::kIncomplete;
    if (outcome != Outcome::kWhole || !fits(fields, dialect)) continue;
    if (fields.breaks() == 0 || dialect.width == 0) return Verdict::kRead;
    const Answer is_several = is_several_rows(text.substr(0, fields.length()), dialect);
    if (is_several == Answer::kPerhaps) return Verdict::kAmbiguous;
    if (is_several == Answer::kNo) return Verdict::kRead;
  }
  return std::nullopt;
}

/// Whether the first line is a row with its quotes as letters. `quoted` is how it went as RFC 4180.
bool read_literally(std::string_view text, const Dialect& dialect, Outcome quoted, bool is_one_line,
                    Fields& fields) {
  if (fields.split(text, Quoting::kNone) != Outcome::kWhole) return false;
  const bool is_cut_off = quoted == Outcome::kUnclosed && fields.length() > text.size();
  if (is_cut_off && dialect.uses_quotes) return false;
  const Answer answer = dialect.width == 0 ? Answer::kYes : is_row(fields, dialect);
  // A row that lacks a field must not make up for it with a separator within its quotes.
  return is_one_line ? answer == Answer::kYes && !dialect.uses_quotes : answer != Answer::kNo;
}

/// Leaves the record that `text` starts with in `fields`. The verdict does not depend on how much
/// text follows the record, so that a chunk reads as it did when it was cut.
Verdict read_record(std::string_view text, const Dialect& dialect, bool may_continue,
                    Fields& fields) {
  may_continue = may_continue && text.size() <= kMaxRecordBytes;
  text = text.substr(0, kMaxRecordBytes + 1);
  const Outcome first =
      fields.split(text, dialect.quoting.value_or(Quoting::kDoubled), most_fields(dialect));
  const bool is_one_line = first == Outcome::kWhole && fields.breaks() == 0;
  if (is_one_line && (fits(fields, dialect) || !fields.has_quotes())) return Verdict::kRead;
  if (dialect.quoting) {
    if (first == Outcome::kUnclosed && may_continue) return Verdict::kIncomplete;
    return first == Outcome::kWhole ? Verdict::kRead : Verdict::kMalformed;
  }
  if (const auto verdict = read_quoted(text, dialect, may_continue, fields)) return *verdict;
  if (read_literally(text, dialect, first, is_one_line, fields)) return Verdict::kRead;
  fields.split(text, Quoting::kDoubled, most_fields(dialect));
  return is_one_line ? Verdict::kRead : Verdict::kMalformed;
}

/// Whether every reading ends the record with this line, whatever follows.
bool is_whole_record(std::string_view line, char separator) {
  bool is_within = false;
  for (std::size_t at = line.find('"'); at != kNowhere; at = line.find('"', at + 1)) {
    const char before = at == 0 ? separator : line[at - 1];
    if (before == '\\' || (!is_within && before != separator && before != '"')) return false;
    is_within = !is_within;
  }
  return !is_within;
}

}  // namespace

Records::Records(std::string_view text, const Dialect& dialect, const std::filesystem::path& path,
                 std::size_t first_line)
    : text_(text),
      dialect_(dialect),
      path_(path),
      fields_(dialect.separator),
      next_line_(first_line) {}

bool Records::next() {
  if (at_ >= text_.size()) return false;
  line_ = next_line_;
  const std::string_view rest = text_.substr(at_);
  const Verdict verdict = read_record(rest, dialect_, false, fields_);
  if (verdict == Verdict::kRead && fields_.length() <= kMaxRecordBytes + 1) {
    at_ += fields_.length();
    next_line_ += fields_.breaks() + 1;
    return true;
  }
  const std::string place = fmt::format("{}, line {}", quote_path(path_), line_);
  if (verdict == Verdict::kRead) {
    refuse("{}: the row is longer than the limit of {} MiB", place, kMaxRecordBytes >> 20);
  }
  if (verdict == Verdict::kAmbiguous) {
    refuse(
        "{}: a quote opens here and closes on line {}, but each line between could be a row; give "
        "--quoting none if they are rows, or --quoting doubled if they are one text",
        place, line_ + fields_.breaks());
  }
  const Outcome outcome = fields_.split(rest, dialect_.quoting.value_or(Quoting::kDoubled));
  if (outcome == Outcome::kTooMany) {
    refuse("{}: the row has more than the limit of {} fields", place, kMaxFields);
  }
  if (outcome == Outcome::kUnclosed) {
    refuse("{}: a quote is never closed; the file may be truncated", place);
  }
  if (outcome == Outcome::kWhole) {
    refuse("{}: expected {} fields, but found {} in a row whose quotes run on to line {}", place,
           dialect_.width, fields_.values().size(), line_ + fields_.breaks());
  }
  refuse("{}: a quote is not closed, or one within quotes is not doubled (\"\"), in {}", place,
         excerpt(rest.substr(0, rest.find('\n'))));
}

std::size_t cut_at_last_record(std::string_view text, const Dialect& dialect) {
  // Beyond the limit a quote counts as never closed, so the partial last line does no harm.
  const std::size_t lines = cut_at_last_line(text);
  Fields fields(dialect.separator);
  std::size_t whole = 0;
  while (whole < lines) {
    const std::size_t quote = text.find('"', whole);
    if (quote >= lines) break;
    whole += cut_at_last_line(text.substr(whole, quote - whole));
    const std::size_t end = text.find('\n', quote);
    if (is_whole_record(text.substr(whole, end - whole), dialect.separator)) {
      whole = end + 1;
      continue;
    }
    const std::size_t reach = text.size() - whole > kMaxRecordBytes ? text.size() : lines;
    const Verdict verdict = read_record(text.substr(whole, reach - whole), dialect, true, fields);
    if (verdict == Verdict::kIncomplete || whole + fields.length() > lines) return whole;
    if (verdict != Verdict::kRead) break;  // Its reader will say what is wrong.
    whole += fields.length();
  }
  return lines;
}

}  // namespace roundel::data

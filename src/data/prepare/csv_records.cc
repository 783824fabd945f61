#include "data/prepare/csv_records.h"

#include <algorithm>

#include "core/text.h"
#include "data/file.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

bool is_blank(char letter, char separator) {
  return letter == ' ' || (letter == '\t' && separator != '\t');
}

std::size_t find_closing_quote(std::string_view text, std::size_t opening) {
  std::size_t at = text.find('"', opening + 1);
  while (at != kNowhere && at + 1 < text.size() && text[at + 1] == '"') at = text.find('"', at + 2);
  return at;
}

bool begins_a_field(std::string_view text, std::size_t at, char separator) {
  while (at > 0 && text[at - 1] != separator && is_blank(text[at - 1], separator)) --at;
  return at == 0 || text[at - 1] == separator || text[at - 1] == '\n';
}

}  // namespace

CsvRecords::CsvRecords(std::string_view text, char separator, const std::filesystem::path& path,
                       std::size_t first_line)
    : text_(text), separator_(separator), path_(path), next_line_(first_line) {}

void CsvRecords::skip_blanks() {
  while (at_ < text_.size() && is_blank(text_[at_], separator_)) ++at_;
}

void CsvRecords::skip_to_delimiter() {
  while (at_ < text_.size() && text_[at_] != separator_ && text_[at_] != '\n') ++at_;
}

std::string_view CsvRecords::take_field() {
  skip_blanks();
  last_is_quoted_ = at_ < text_.size() && text_[at_] == '"';
  if (last_is_quoted_) return take_quoted();
  const std::size_t begin = at_;
  skip_to_delimiter();
  return trim(text_.substr(begin, at_ - begin));
}

std::string_view CsvRecords::take_quoted() {
  const std::size_t opening = at_;
  const std::size_t closing = find_closing_quote(text_, opening);
  if (closing == kNowhere) {
    refuse("{}, line {}: a quote is never closed; the file may be truncated", quote_path(path_),
           next_line_);
  }
  const std::string_view content = text_.substr(opening + 1, closing - opening - 1);
  const auto breaks = static_cast<std::size_t>(std::ranges::count(content, '\n'));
  at_ = closing + 1;
  skip_to_delimiter();
  const std::string_view after = trim(text_.substr(closing + 1, at_ - closing - 1));
  if (!after.empty()) {
    // Such as `"Big" Jim`, written by a program that quotes nothing.
    if (breaks == 0 && content.find(separator_) == kNowhere) {
      return trim(text_.substr(opening, at_ - opening));
    }
    refuse("{}, line {}: a quoted field is followed by {}; a quote within it must be doubled",
           quote_path(path_), next_line_, excerpt(after));
  }
  next_line_ += breaks;
  if (breaks == 0 && content.find('"') == kNowhere) return trim(content);
  std::string& value = unescaped_.emplace_back();
  for (std::size_t i = 0; i < content.size(); ++i) {
    if (content[i] == '"' || content.substr(i).starts_with("\r\n")) ++i;
    value += content[i];
  }
  return trim(value);
}

bool CsvRecords::next() {
  while (at_ < text_.size()) {
    line_ = next_line_;
    fields_.clear();
    unescaped_.clear();
    bool has_value = false;
    for (bool has_more = true; has_more; ++at_) {
      fields_.push_back(take_field());
      has_value = has_value || !fields_.back().empty();
      has_more = at_ < text_.size() && text_[at_] != '\n';
    }
    ++next_line_;
    if (separator_ == ' ' && fields_.back().empty() && !last_is_quoted_) fields_.pop_back();
    if (has_value) return true;
  }
  return false;
}

std::size_t cut_at_last_record(std::string_view text, char separator) {
  std::size_t whole = 0;
  for (std::size_t at = 0;;) {
    const std::size_t quote = text.find('"', at);
    const std::size_t newline = text.substr(at, quote - at).rfind('\n');
    if (newline != kNowhere) whole = at + newline + 1;
    if (quote == kNowhere) return whole;
    const std::size_t end =
        begins_a_field(text, quote, separator) ? find_closing_quote(text, quote) : quote;
    if (end == kNowhere) return whole;
    at = end + 1;
  }
}

}  // namespace roundel::data

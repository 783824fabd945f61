#include "data/table/fields.h"

#include <algorithm>
#include <span>

#include "core/text.h"
#include "os/text_input.h"

namespace roundel::data {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

std::size_t find_closing_quote(std::string_view text, std::size_t opening, Quoting quoting) {
  std::size_t at = text.find('"', opening + 1);
  while (at != kNowhere) {
    if (quoting == Quoting::kBackslash) {
      const std::size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
      if (backslashes % 2 == 0) break;
    } else if (text.substr(at + 1, 1) == "\"") {
      ++at;
    } else {
      break;
    }
    at = text.find('"', at + 1);
  }
  return at;
}

void unescape(std::string_view content, Quoting quoting, std::string& value) {
  for (std::size_t i = 0; i < content.size(); ++i) {
    const std::string_view pair = content.substr(i, 2);
    const bool is_escape =
        quoting == Quoting::kBackslash ? pair == "\\\"" || pair == "\\\\" : pair == "\"\"";
    if (is_escape || pair == "\r\n") ++i;
    value += content[i];
  }
}

}  // namespace

bool Fields::is_blank(char letter) const {
  return letter == ' ' || (letter == '\t' && separator_ != '\t');
}

void Fields::skip_to_delimiter() {
  // Locals, since a store to a member could change the text for all that the compiler knows.
  const std::string_view text = text_;
  const char separator = separator_;
  std::size_t at = at_;
  while (at < text.size() && text[at] != separator && text[at] != '\n') ++at;
  at_ = at;
}

std::string_view Fields::take_plain(std::size_t begin) {
  skip_to_delimiter();
  std::string_view value = text_.substr(begin, at_ - begin);
  while (value.ends_with('\r')) value.remove_suffix(1);
  return value;
}

void Fields::add_plain(std::size_t begin) {
  const std::string_view value = take_plain(separator_ == ' ' ? at_ : begin);
  if (separator_ != ' ' || values_.empty() || !value.empty()) values_.push_back(value);
}

Fields::Outcome Fields::take_quoted(Quoting quoting) {
  const std::size_t opening = at_;
  const std::size_t closing = find_closing_quote(text_, opening, quoting);
  const bool is_closed = closing != kNowhere;
  const std::string_view content = text_.substr(opening + 1, closing - opening - 1);
  at_ = is_closed ? closing + 1 : text_.size();
  if (!is_closed) return Outcome::kUnclosed;
  const std::size_t breaks = count_line_breaks(content);
  if (!trim(take_plain(closing + 1)).empty()) {
    if (quoting != Quoting::kPartial || breaks > 0 || content.find(separator_) != kNowhere) {
      return Outcome::kTextAfterQuote;
    }
    values_.push_back(take_plain(opening));
    return Outcome::kWhole;
  }
  has_quotes_ = true;
  breaks_ += breaks;
  if (breaks == 0 && quoting != Quoting::kBackslash && content.find('"') == kNowhere) {
    values_.push_back(content);
  } else {
    unescape(content, quoting, unescaped_.emplace_back());
    values_.emplace_back(unescaped_.back());
  }
  return Outcome::kWhole;
}

Fields::Outcome Fields::split(std::string_view text, Quoting quoting, std::size_t width) {
  text_ = text;
  at_ = text.starts_with("\xef\xbb\xbf") ? 3 : 0;  // Joined files have a mark at each seam.
  breaks_ = 0;
  has_quotes_ = false;
  values_.clear();
  if (!unescaped_.empty()) unescaped_.clear();
  for (bool has_more = true; has_more; ++at_) {
    if (values_.size() == kMaxFields) return Outcome::kTooMany;
    const std::size_t begin = at_;
    while (at_ < text.size() && is_blank(text[at_])) ++at_;
    if (quoting != Quoting::kNone && at_ < text.size() && text[at_] == '"') {
      if (const Outcome outcome = take_quoted(quoting); outcome != Outcome::kWhole) return outcome;
      if (breaks_ > 0 && values_.size() > width) return Outcome::kTooMany;
    } else {
      add_plain(begin);
    }
    has_more = at_ < text.size() && text[at_] != '\n';
  }
  return Outcome::kWhole;
}

bool Fields::fill(std::size_t width) const {
  return values_.size() >= width &&
         std::ranges::all_of(std::span(values_).subspan(width),
                             [](std::string_view value) { return trim(value).empty(); });
}

}  // namespace roundel::data

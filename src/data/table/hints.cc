#include "data/table/hints.h"

#include "core/text.h"
#include "data/refuse.h"

namespace roundel::data {

std::string TableFormat::identity() const {
  return fmt::format(
      "{} {} {} {}", quote(encoding.value_or("")), static_cast<int>(separator.value_or(0)),
      quoting ? static_cast<int>(*quoting) : -1, has_header ? static_cast<int>(*has_header) : -1);
}

std::optional<char> parse_separator(std::string_view text) {
  if (text == "auto") return std::nullopt;
  if (lower_case(text) == "tab" || text == "\\t") return '\t';
  if (text == "space") return ' ';
  if (text.size() != 1 || text.find_first_of("\"\r\n") == 0) {
    refuse("the separator must be tab, space, or one ASCII character other than a quote, but is {}",
           excerpt(text));
  }
  return text[0];
}

std::optional<Quoting> parse_quoting(std::string_view text) {
  if (text == "auto") return std::nullopt;
  if (text == "doubled") return Quoting::kDoubled;
  if (text == "backslash") return Quoting::kBackslash;
  if (text == "none") return Quoting::kNone;
  refuse("--quoting must be doubled, backslash or none, but is {}", excerpt(text));
}

}  // namespace roundel::data

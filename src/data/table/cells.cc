#include "data/table/cells.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "core/text.h"
#include "data/real.h"

namespace roundel::data {
namespace {

using namespace std::string_view_literals;

bool take_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text = trim(text.substr(prefix.size()));
  return true;
}

bool take_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text = trim(text.substr(0, text.size() - suffix.size()));
  return true;
}

bool take_minus(std::string_view& text) { return take_prefix(text, "-") || take_prefix(text, "−"); }

std::size_t count_digits(std::string_view text) {
  return static_cast<std::size_t>(std::ranges::find_if_not(text, is_digit) - text.begin());
}

/// Takes the digits before the decimal mark, without the marks between their groups.
std::optional<std::string> take_whole_part(std::string_view& text, char decimal) {
  const std::array marks{
      decimal == '.' ? ","sv : "."sv, " "sv, "'"sv, "’"sv, "\u00a0"sv, "\u202f"sv};
  std::string digits(text.substr(0, count_digits(text)));
  text.remove_prefix(digits.size());
  const auto* const mark =
      std::ranges::find_if(marks, [&](std::string_view one) { return text.starts_with(one); });
  if (mark == marks.end()) return digits;
  if (digits.empty() || digits.size() > 3 || digits[0] == '0') return std::nullopt;
  std::size_t group = 0;
  while (text.starts_with(*mark)) {
    text.remove_prefix(mark->size());
    group = count_digits(text);
    // India groups all but the last three digits in pairs.
    if (group != 3 && (group != 2 || *mark != ",")) return std::nullopt;
    digits += text.substr(0, group);
    text.remove_prefix(group);
  }
  if (group != 3) return std::nullopt;
  return digits;
}

std::optional<double> parse_formatted(std::string_view text, char decimal) {
  bool negative = text.ends_with(')') && take_prefix(text, "(") && take_suffix(text, ")");
  negative = negative || take_minus(text);
  if (!negative) take_prefix(text, "+");
  for (const std::string_view currency : {"$"sv, "€"sv, "£"sv, "¥"sv, "₹"sv}) {
    if (take_prefix(text, currency) || take_suffix(text, currency)) break;
  }
  negative = negative || take_minus(text) || take_suffix(text, "-");
  const double scale = take_suffix(text, "%") ? 100 : 1;

  std::optional<std::string> plain = take_whole_part(text, decimal);
  if (!plain) return std::nullopt;
  if (text.starts_with(decimal)) {
    *plain += '.';
    text.remove_prefix(1);
  } else if (plain->empty() || text.starts_with('.')) {
    return std::nullopt;
  }
  const std::optional<double> value = parse_real(plain->append(text));
  if (!value) return std::nullopt;
  return (negative ? -*value : *value) / scale;
}

bool is_among(std::string_view cell, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, cell) != words.end();
}

/// In English, German, French and Spanish. Any other word after a hash may be a hashtag.
bool is_spreadsheet_error(std::string_view cell) {
  return is_among(cell, {"#N/A",   "#NA",      "#DIV/0!",  "#VALUE!",  "#REF!",   "#NAME?",
                         "#NUM!",  "#NULL!",   "#SPILL!",  "#CALC!",   "#ERROR!", "#NV",
                         "#WERT!", "#BEZUG!",  "#ZAHL!",   "#VALEUR!", "#NOM?",   "#NOMBRE!",
                         "#N/D",   "#¡DIV/0!", "#¡VALOR!", "#¡REF!"});
}

}  // namespace

bool is_missing(std::string_view cell) {
  if (cell.size() > 10 || (!cell.empty() && is_digit(cell[0]))) return false;
  if (cell.starts_with('#')) return is_spreadsheet_error(cell);
  return is_among(cell, {"", "?", "NA", "N/A", "n/a", "N/a", "<NA>", "NaN", "nan", "NAN", "NaT",
                         "NULL", "Null", "null", "(null)", "<null>", "\\N"});
}

bool is_missing_number(std::string_view cell) {
  // LibreOffice numbers its errors, and Windows has its own infinity.
  if (cell.starts_with("Err:") || cell.starts_with("1.#") || cell.starts_with("-1.#")) return true;
  if (!cell.empty() && is_digit(cell.back())) return false;
  // An error in any language, or the hashes of a column that was too narrow.
  if (cell.starts_with('#') &&
      (cell.ends_with('!') || cell.ends_with('?') || cell.ends_with('#'))) {
    return true;
  }
  return cell.size() <= 10 &&
         (is_missing(cell) ||
          is_among(lower_case(cell), {"-",        "--",        "–",         "—",   ".",    "none",
                                      "na",       "n.a.",      "n/a",       "nan", "-nan", "null",
                                      "nil",      "missing",   "unknown",   "inf", "+inf", "-inf",
                                      "infinity", "+infinity", "-infinity", "∞",   "-∞"}));
}

std::optional<double> parse_number(std::string_view cell, char decimal) {
  if (decimal == '.' || cell.find('.') == std::string_view::npos) {
    if (const std::optional<double> value = parse_real(cell)) return value;
  }
  if (std::ranges::none_of(cell, is_digit)) return std::nullopt;
  return parse_formatted(cell, decimal);
}

bool is_number(std::string_view cell) { return parse_number(cell, '.') || parse_number(cell, ','); }

std::string label_class(std::string_view cell) {
  take_suffix(cell, ".");
  if (is_missing(cell)) return "";
  for (const char decimal : {'.', ','}) {
    // Adding 0 drops the sign of -0.
    if (const auto value = parse_number(cell, decimal)) return fmt::format("{}", *value + 0.0);
  }
  std::string word = lower_case(cell);
  if (is_among(word, {"true", "t", "yes", "y", "positive", "pos"})) return "1";
  if (is_among(word, {"false", "f", "no", "n", "negative", "neg"})) return "0";
  return word;
}

}  // namespace roundel::data

#include "data/encoding/cell_encoding.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "core/text.h"
#include "data/encoding/decimal_marks.h"
#include "data/real.h"
#include "data/refuse.h"
#include "data/table/cells.h"

namespace roundel::data {
namespace {

/// From this many digits on, spreadsheets write a number with an exponent and six digits.
constexpr std::size_t kLongNumber = 12;

std::string_view take_digits(std::string_view& text) {
  const std::string_view digits(text.begin(), std::ranges::find_if_not(text, is_digit));
  text.remove_prefix(digits.size());
  return digits;
}

/// Digits, and then perhaps a fraction and a positive exponent.
struct Numeral {
  static std::optional<Numeral> of(std::string_view cell) {
    Numeral numeral{.is_negative = cell.starts_with('-')};
    cell.remove_prefix(numeral.is_negative ? 1 : 0);
    numeral.whole = take_digits(cell);
    if (numeral.whole.empty()) return std::nullopt;
    if (cell.starts_with('.') || cell.starts_with(',')) {
      cell.remove_prefix(1);
      numeral.fraction = take_digits(cell);
      if (numeral.fraction.empty()) return std::nullopt;
    }
    if (cell.empty()) return numeral;
    // The plus tells an exponent from a hexadecimal id such as "1e234".
    if (numeral.whole.size() != 1 || cell.size() > 4 ||
        !(cell.starts_with("e+") || cell.starts_with("E+"))) {
      return std::nullopt;
    }
    const std::int64_t exponent = parse_integer(cell.substr(2)).value_or(0);
    if (exponent <= 0) return std::nullopt;
    numeral.exponent = static_cast<std::size_t>(exponent);
    return numeral;
  }

  [[nodiscard]] bool is_rounded() const {
    return exponent + 1 >= kLongNumber && fraction.size() < exponent;
  }

  bool is_negative = false;
  std::string_view whole{};
  std::string_view fraction{};
  std::size_t exponent = 0;
};

/// Spreadsheets write these two words in capitals, and pandas with one.
std::optional<bool> truth_of(std::string_view cell) {
  if (cell.size() < 4 || cell.size() > 9) return std::nullopt;
  // Spreadsheets translate them.
  const std::string word = lower_case(cell);
  if (word == "true" || word == "wahr" || word == "vrai" || word == "verdadero") return true;
  if (word == "false" || word == "falsch" || word == "faux" || word == "falso") return false;
  return std::nullopt;
}

std::string without_leading_zeros(std::string digits) {
  return digits.erase(0, std::min(digits.find_first_not_of('0'), digits.size() - 1));
}

}  // namespace

bool MissingMarks::is_extra(std::string_view cell) const {
  return std::ranges::find(extra, cell) != extra.end();
}

bool MissingMarks::category(std::string_view cell) const {
  return is_missing(cell) || is_extra(cell);
}

bool MissingMarks::number(std::string_view cell) const {
  if (is_missing_number(cell) || is_extra(cell)) return true;
  if (extra.empty()) return false;
  // A mark such as -999 is written -999.0 in a column that has fractions.
  const std::optional<std::string> digits = whole_number(cell);
  return digits && is_extra(*digits);
}

std::optional<std::string> whole_number(std::string_view cell) {
  const std::optional<Numeral> numeral = Numeral::of(cell);
  if (!numeral || numeral->is_rounded()) return std::nullopt;
  // "17,000" may well be seventeen thousand.
  if (numeral->exponent == 0 && numeral->fraction.size() == 3) return std::nullopt;
  const std::string_view shifted = numeral->fraction.substr(0, numeral->exponent);
  if (numeral->fraction.find_first_not_of('0', shifted.size()) != std::string_view::npos) {
    return std::nullopt;
  }
  std::string digits(numeral->is_negative ? "-" : "");
  digits.append(numeral->whole).append(shifted).append(numeral->exponent - shifted.size(), '0');
  return digits;
}

std::optional<std::string> id_digits(std::string_view cell) {
  if (std::optional<std::string> digits = whole_number(cell)) return digits;
  if (cell.size() < 5 || !is_digit(cell.front()) || !is_digit(cell.back())) return std::nullopt;
  // Marks only group the digits if the number is the same without them.
  std::string digits;
  std::ranges::copy_if(cell, std::back_inserter(digits), is_digit);
  const std::optional<double> value = parse_real(digits);
  if (value > 0 && (parse_number(cell, '.') == value || parse_number(cell, ',') == value))
    return digits;
  return std::nullopt;
}

bool is_rounded_id(std::string_view cell) {
  const std::optional<Numeral> numeral = Numeral::of(cell);
  return numeral && numeral->is_rounded();
}

std::string lost_digits(std::string_view cell, std::string_view column) {
  return fmt::format(
      "the column {} holds ids, but {} has lost its last digits, as a long id does in a "
      "spreadsheet or as a float; export the column again, as text",
      excerpt(column), excerpt(cell));
}

std::optional<double> NumberEncoder::read(std::string_view cell) const {
  if (missing_->number(cell)) return std::nullopt;
  char decimal = decimal_.value_or('.');
  if (!decimal_ && cell.find_first_of(".,") != std::string_view::npos) {
    DecimalEvidence evidence;
    evidence.add(cell, 0);
    if (!evidence.ambiguous_cell.empty()) throw BadCell(evidence.doubt(column_->name));
    decimal = evidence.mark().value_or('.');
  }
  if (const std::optional<double> value = parse_number(cell, decimal)) return value;
  throw BadCell(fmt::format(
      "{} is not a number{}, but the column {} is numerical; correct it, name it in "
      "--missing, or prepare the data with the column in --categorical",
      excerpt(cell), decimal == ',' ? " with a decimal comma" : "", excerpt(column_->name)));
}

CategoryEncoder::CategoryEncoder(const PreparedColumn& column, Vocabulary vocabulary,
                                 const MissingMarks& missing)
    : column_(&column), vocabulary_(std::move(vocabulary)), missing_(&missing) {
  std::vector<std::pair<std::int32_t, std::string>> longer;
  std::unordered_map<std::string, std::string> padded;
  vocabulary_.texts().for_each([&](std::string_view text, std::uint32_t value) {
    const auto id = static_cast<std::int32_t>(value);
    if (const std::optional<bool> truth = truth_of(text)) {
      std::int32_t& known = truth_ids_[*truth ? 1 : 0];
      if (known == 0 || id < known) known = id;
    }
    const std::optional<std::string> digits = id_digits(text);
    if (!digits) return;
    has_long_numbers_ |= digits->size() >= kLongNumber;
    const std::string shortest = without_leading_zeros(*digits);
    if (text == shortest) return;
    longer.emplace_back(id, *digits);
    zeros_count_ |= padded.try_emplace(shortest, *digits).first->second != *digits ||
                    (*digits != shortest && vocabulary_.look_up(shortest) != 0);
  });
  // Of several spellings, the most frequent one has the say.
  std::ranges::sort(longer);
  for (const auto& [id, digits] : longer) {
    shortened_.try_emplace(zeros_count_ ? digits : without_leading_zeros(digits), id);
  }
}

std::int32_t CategoryEncoder::operator()(std::string_view cell) const {
  if (missing_->is_extra(cell)) return 0;
  if (const std::int32_t id = vocabulary_.look_up(cell); id != 0) return id;
  if ((cell == "0" || cell == "1") && truth_ids_[0] != 0 && truth_ids_[1] != 0) {
    return truth_ids_[cell == "1" ? 1 : 0];
  }
  const std::optional<std::string> digits = id_digits(cell);
  if (!digits) {
    if (has_long_numbers_ && is_rounded_id(cell)) throw BadCell(lost_digits(cell, column_->name));
    const std::optional<bool> truth = truth_of(cell);
    return truth ? truth_ids_[*truth ? 1 : 0] : 0;
  }
  const std::string shortest = zeros_count_ ? *digits : without_leading_zeros(*digits);
  if (const auto found = shortened_.find(shortest); found != shortened_.end()) return found->second;
  return shortest == cell ? 0 : vocabulary_.look_up(shortest);
}

void refuse_third_class(std::string_view cell, const std::array<std::string, 2>& classes) {
  throw BadCell(
      fmt::format("the label {} is neither {} nor {}; a label must have two values, so turn "
                  "ratings or counts into yes and no first",
                  excerpt(cell), excerpt(classes[0]), excerpt(classes[1])));
}

LabelEncoder::LabelEncoder(const std::array<std::string, 2>& classes, const MissingMarks& missing)
    : classes_(classes),
      keys_{label_class(classes[0]), label_class(classes[1])},
      missing_(&missing) {}

std::optional<std::int32_t> LabelEncoder::operator()(std::string_view cell) const {
  if (missing_->is_extra(cell)) return std::nullopt;
  if (cell == classes_[0]) return 0;
  if (cell == classes_[1]) return 1;
  const std::string key = label_class(cell);
  if (key.empty()) return std::nullopt;
  if (key == keys_[0]) return 0;
  if (key == keys_[1]) return 1;
  if (is_missing_number(cell)) return std::nullopt;
  refuse_third_class(cell, classes_);
}

std::optional<double> read_criteo_integer(std::string_view cell, std::size_t column) {
  if (cell.empty()) return std::nullopt;
  const std::optional<double> value = parse_real(cell);
  // "70.000" may well be seventy thousand.
  const bool may_be_grouped = cell.size() > 4 && cell.ends_with(".000");
  if (value && *value == std::floor(*value) && !may_be_grouped) return value;
  throw BadCell(fmt::format("column {} must be an integer, but is {}", column, excerpt(cell)));
}

}  // namespace roundel::data

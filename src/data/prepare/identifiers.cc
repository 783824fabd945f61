#include "data/prepare/identifiers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "data/encoding/cell_encoding.h"
#include "data/refuse.h"
#include "data/table/names.h"

namespace roundel::data {
namespace {

// Lists of words, with a space at each side of each.

/// These name an id at the end of a name, whatever the numbers look like.
constexpr std::string_view kIdWords =
    " id ids uid uuid guid identifier code sku zip zipcode postcode postalcode pincode plz isbn "
    "ean "
    "upc gtin asin barcode fips ";
/// These do so if the numbers are whole.
constexpr std::string_view kKeyWords = " key pk fk idx hash phone telephone ssn ";
/// What is known by a number, so that "order_number" is an id, and "children_number" is not.
constexpr std::string_view kThings =
    " account acct ad article banner batch book branch campaign card case category client contract "
    "cust customer device doc document employee event flight game group invoice item job listing "
    "loan lot member merchant model movie order part passenger patient person phone player policy "
    "post product query record ref reference row seller serial session shop site song store "
    "student "
    "supplier team ticket track transaction user vendor video visitor zip postal ";
/// These need no further word.
constexpr std::string_view kSubjects = " user item customer movie product shop store row index ";
/// What people call a column that numbers the rows.
constexpr std::string_view kCounters = " n no nr num number idx line obs seq sno srno slno ";
/// With one of these, a name tells how much there is of something, as "count_user_id" does.
constexpr std::string_view kMeasures =
    " count cnt n num nunique total sum mean avg average median std min max of per has is ";
/// These do so at its end.
constexpr std::string_view kLastMeasures = " age rate ratio freq frequency len length score ";
constexpr std::string_view kTimeWords = " time timestamp ts date datetime at epoch ns us ";
/// The ends of English words, which "userid" and "sessionid" do not have.
constexpr std::string_view kEnglishEnds =
    " aid lid mid grid brid arid cid bid pid uid oid vid kid gid did nid tid ";

bool is_among(std::string_view word, std::string_view list) {
  return list.find(fmt::format(" {} ", word)) != std::string_view::npos;
}

/// Without the digits that number a name, as in "user_id2" and "item_id_1".
std::vector<std::string> words_without_numbers(std::string_view name) {
  std::vector<std::string> words = words_of(name);
  for (std::string& word : words) word.erase(word.find_last_not_of("0123456789") + 1);
  std::erase(words, "");
  return words;
}

/// Such as "userid" and "ordernumber".
bool is_compound_id(std::string_view word) {
  for (const std::string_view end : {"id", "no", "nr", "num", "number", "code", "key"}) {
    if (word.ends_with(end) && is_among(word.substr(0, word.size() - end.size()), kThings)) {
      return true;
    }
  }
  if (word.ends_with("nummer")) return true;
  if (!word.ends_with("id") || word.size() < 3) return false;
  if (word.size() == 3) return !is_among(word, " aid bid did hid kid lid mid ");
  return !is_among(word.substr(word.size() - 3), kEnglishEnds) &&
         !is_among(word.substr(word.size() - 4), kEnglishEnds);
}

}  // namespace

bool names_an_id(std::string_view name, bool are_whole) {
  const std::vector<std::string> words = words_without_numbers(name);
  if (words.empty()) return false;
  const auto is_measure = [](const std::string& word) { return is_among(word, kMeasures); };
  const std::string& last = words.back();
  if (std::any_of(words.begin(), words.end() - 1, is_measure)) return false;
  if (is_among(last, kIdWords)) return true;
  if (!are_whole) return false;
  if (is_among(last, kKeyWords) || is_compound_id(last)) return true;
  if (words.size() == 1) return is_among(last, kSubjects);
  const std::string& before = words[words.size() - 2];
  if (is_among(last, " no nr nbr ")) return !is_among(before, " yes votes vote ");
  if (is_among(last, " num number index ") && is_among(before, kThings)) return true;
  if (is_measure(last) || is_among(last, kLastMeasures)) return false;
  return words.front() == "id" || (before == "id" && is_among(last, " x y enc encoded hashed "));
}

void IdentifierSigns::add(std::string_view cell, double value, std::size_t row) {
  follows_rows_[0] &= value == static_cast<double>(row);
  follows_rows_[1] &= value == static_cast<double>(row + 1);
  if (value != std::floor(value)) {
    ++fractions_;
    return;
  }
  const std::optional<std::string> number = whole_number(cell);
  if (!number) {
    if (!is_rounded_id(cell)) {
      ++amounts_;
    } else if (rounded_.text.empty()) {
      rounded_ = {.text = std::string(cell), .row = row};
    }
    return;
  }
  ++whole_;
  respelled_ += number->size() != cell.size() || cell.find('+') != std::string_view::npos ? 1 : 0;
  const std::string_view digits = std::string_view(*number).substr(number->front() == '-' ? 1 : 0);
  shortest_ = std::min(shortest_, digits.size());
  longest_ = std::max(longest_, digits.size());
  // Seconds or milliseconds since 1970, or a date and a time in digits.
  could_be_times_ &= digits.starts_with('1') || digits.starts_with("20");
  if (number->size() > 1 && number->front() == '0' && with_leading_zero_.empty()) {
    with_leading_zero_ = cell;
  }
  if (digits.size() > std::numeric_limits<double>::digits10) {
    if (too_long_.empty()) too_long_ = cell;
    several_are_too_long_ |= too_long_ != cell;
  }
}

bool IdentifierSigns::counts_rows(std::string_view name) const {
  const std::string key = key_of(name);
  return whole_ >= 20 && (follows_rows_[0] || follows_rows_[1]) &&
         (key.empty() || is_among(key, kCounters));
}

std::optional<std::string> IdentifierSigns::reason(std::string_view name) const {
  if (names_an_id(name, fractions_ == 0)) return "by its name";
  if (fractions_ + amounts_ > 0) return std::nullopt;
  if (!with_leading_zero_.empty()) return "by the leading zero of " + excerpt(with_leading_zero_);
  if (std::ranges::any_of(words_of(name),
                          [](const auto& word) { return is_among(word, kTimeWords); })) {
    return std::nullopt;
  }
  // One huge value among ordinary ones stands for "never" or "no limit".
  if (several_are_too_long_ || (!too_long_.empty() && shortest_ == longest_)) {
    return fmt::format("since {} has more digits than a float holds", excerpt(too_long_));
  }
  // Quantities of this size differ in length.
  if (whole_ >= 20 && shortest_ == longest_ && longest_ >= 10 && !could_be_times_) {
    return fmt::format("since all have {} digits, more than a 32-bit float holds", longest_);
  }
  return std::nullopt;
}

}  // namespace roundel::data

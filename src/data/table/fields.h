#pragma once

// Splits one record into fields, under one way of quoting. With a space for the separator, a run of
// spaces is one.

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::data {

/// The separator of a file with one column.
inline constexpr char kNoSeparator = '\n';
/// Above the limit of columns, since spreadsheets may pad a row with empty cells.
inline constexpr std::size_t kMaxFields = 65536;

enum class Quoting : std::uint8_t {
  /// RFC 4180.
  kDoubled,
  /// `\"` and `\\` within quotes, as Spark and MySQL write them.
  kBackslash,
  /// As kDoubled, but a field that only starts with a quotation, such as `"Big" Jim`, is literal.
  kPartial,
  /// Quotes are letters like any other.
  kNone,
};

class Fields {
 public:
  enum class Outcome : std::uint8_t { kWhole, kUnclosed, kTextAfterQuote, kTooMany };

  explicit Fields(char separator) : separator_(separator) {}

  /// Splits the record that `text` starts with. One of several lines stops short at more than
  /// `width` values, so that a stray quote costs little.
  Outcome split(std::string_view text, Quoting quoting, std::size_t width = kMaxFields);

  /// Without their quotes, but with their spaces. Valid until the next call.
  [[nodiscard]] const std::vector<std::string_view>& values() const { return values_; }
  /// Whether there are `width` of them, and after those only empty ones.
  [[nodiscard]] bool fill(std::size_t width) const;
  /// Of the record, with its line break, which counts even if the text ends without one.
  [[nodiscard]] std::size_t length() const { return at_; }
  /// Line breaks within quotes.
  [[nodiscard]] std::size_t breaks() const { return breaks_; }
  [[nodiscard]] bool has_quotes() const { return has_quotes_; }

 private:
  [[nodiscard]] bool is_blank(char letter) const;
  void skip_to_delimiter();
  std::string_view take_plain(std::size_t begin);
  void add_plain(std::size_t begin);
  Outcome take_quoted(Quoting quoting);

  char separator_;
  std::string_view text_;
  std::size_t at_ = 0;
  std::size_t breaks_ = 0;
  bool has_quotes_ = false;
  std::vector<std::string_view> values_;
  std::deque<std::string> unescaped_;
};

}  // namespace roundel::data

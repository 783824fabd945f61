#pragma once

// What the first rows show of a column. It tells a header from data, and a stray quote from a text
// of several lines.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace roundel::data {

/// What such evidence allows, in rising order.
enum class Answer : std::uint8_t { kNo, kPerhaps, kYes };

class ColumnProfile {
 public:
  /// Of a trimmed cell.
  void add(std::string_view cell);

  /// Cells that are not empty or a mark of a missing number.
  [[nodiscard]] std::size_t values() const { return values_; }
  [[nodiscard]] bool has_gaps() const { return cells_ > values_; }
  [[nodiscard]] bool holds(std::string_view cell) const { return counts_.contains(cell); }
  [[nodiscard]] const std::map<std::string, std::size_t, std::less<>>& counts() const {
    return counts_;
  }

  // Each is true of nine tenths of the values.
  [[nodiscard]] bool holds_numbers() const { return is_usual(numbers_); }
  [[nodiscard]] bool repeats() const { return is_usual(repeated_); }
  /// Such as dates, keys and file names, which have a digit, a point or a slash.
  [[nodiscard]] bool holds_codes() const { return is_usual(codes_); }
  /// Three words or more.
  [[nodiscard]] bool holds_prose() const { return is_usual(sentences_); }

 private:
  [[nodiscard]] bool is_usual(std::size_t count) const {
    return count > 0 && 10 * count >= 9 * values_;
  }

  std::size_t cells_ = 0;
  std::size_t values_ = 0;
  std::size_t numbers_ = 0;
  std::size_t repeated_ = 0;
  std::size_t codes_ = 0;
  std::size_t sentences_ = 0;
  /// Of the short cells.
  std::map<std::string, std::size_t, std::less<>> counts_;
};

bool is_code(std::string_view cell);

}  // namespace roundel::data

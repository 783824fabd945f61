#pragma once

// Whether a column of numbers holds ids, which are categories and not quantities.

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace roundel::data {

/// Such as "user_id", "movieId" or "zip code". Some names, such as "user", say so only of whole
/// numbers.
bool names_an_id(std::string_view name, bool are_whole = false);

/// What the spelling of a column's numbers shows.
class IdentifierSigns {
 public:
  /// Takes a cell that is a number, and its value.
  void add(std::string_view cell, double value, std::size_t row);

  /// For the user, why a column of these numbers with this name holds ids. Nothing if it does not.
  [[nodiscard]] std::optional<std::string> reason(std::string_view name) const;
  /// Whether the column numbers the rows, under a name such as "n" or "#".
  [[nodiscard]] bool counts_rows(std::string_view name) const;
  /// Whether all are whole, but only some are written like "17.0".
  [[nodiscard]] bool has_mixed_spellings() const {
    return fractions_ == 0 && respelled_ > 0 && respelled_ < whole_;
  }

  struct Cell {
    std::string text{};
    std::size_t row = 0;
  };
  /// The first that is like "1.23457E+15", if its text is not empty.
  [[nodiscard]] const Cell& rounded() const { return rounded_; }

 private:
  std::size_t fractions_ = 0;
  /// Those that are only digits, and those of them that have ".0" or an exponent.
  std::size_t whole_ = 0;
  std::size_t respelled_ = 0;
  /// Whole in value, but written as an amount: grouped, or with a currency sign.
  std::size_t amounts_ = 0;
  std::size_t shortest_ = std::string::npos;
  std::size_t longest_ = 0;
  bool could_be_times_ = true;
  /// Whether each number so far is that of its row, counted from 0 and from 1.
  std::array<bool, 2> follows_rows_{true, true};
  std::string with_leading_zero_;
  std::string too_long_;
  bool several_are_too_long_ = false;
  Cell rounded_;
};

}  // namespace roundel::data

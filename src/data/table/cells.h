#pragma once

// What the text of a table's cell means.

#include <optional>
#include <string>
#include <string_view>

namespace roundel::data {

/// Empty, or one of the usual marks, such as "?", "NA", "null" and a spreadsheet's "#DIV/0!".
bool is_missing(std::string_view cell);
/// Also marks that could be a category's name elsewhere, such as "-", "None" and "inf".
bool is_missing_number(std::string_view cell);

/// A finite number as programs or spreadsheets write it: perhaps with grouped thousands, a currency
/// sign, a per cent sign, or parentheses for a negative. `decimal` is '.' or ','.
std::optional<double> parse_number(std::string_view cell, char decimal);
/// With either decimal mark.
bool is_number(std::string_view cell);

/// What all spellings of a label share. Case and a final full stop do not count, numbers count by
/// value, and words for yes and no are "1" and "0". Empty for a missing label.
std::string label_class(std::string_view cell);

}  // namespace roundel::data

#include "recommender/scoring/unknown_values.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <fstream>
#include <optional>
#include <string_view>

#include "core/text.h"
#include "data/refuse.h"
#include "os/file.h"

namespace roundel::recommender {
namespace {

using data::excerpt;

/// Fewer values than this may well be new by chance.
constexpr std::size_t kEnoughValues = 10;
/// Of the other columns, so many are tried for a column's values.
constexpr std::size_t kMaxCandidates = 100;

char upper_case(char letter) {
  return letter >= 'a' && letter <= 'z' ? static_cast<char>(letter - 'a' + 'A') : letter;
}

/// What a value may have been before a spreadsheet or another program had it.
std::array<std::string, 6> other_spellings(const std::string& value) {
  std::string upper = value;
  std::ranges::transform(upper, upper.begin(), upper_case);
  std::string capitalised = lower_case(value);
  capitalised.front() = upper.front();
  const auto without = [&](std::string_view letters) {
    std::string rest = value;
    std::erase_if(rest,
                  [&](char letter) { return letters.find(letter) != std::string_view::npos; });
    return rest;
  };
  // Python's b'...' is what bytes become in a CSV file.
  const std::string bare = without("'\"=").substr(value.starts_with("b'") ? 1 : 0);
  return {lower_case(value), upper,
          capitalised,       bare,
          without(",. "),    value.substr(0, value.rfind(" 00:00:00"))};
}

bool is_most(std::size_t count, const ColumnTally& column) {
  return 2 * count > column.examples.size();
}

std::optional<std::string> respelling(const TableInput& input, std::size_t feature,
                                      const ColumnTally& column) {
  std::string cause;
  std::size_t found = 0;
  for (const std::string& value : column.examples) {
    for (const std::string& other : other_spellings(value)) {
      if (other == value || !input.knows(feature, other)) continue;
      if (found++ == 0) {
        cause = fmt::format("the file has {} where the training data had {}", excerpt(value),
                            excerpt(other));
      }
      break;
    }
  }
  return is_most(found, column) ? std::optional(cause) : std::nullopt;
}

/// With one 9 for each run of digits, as in "9-9-9".
std::string shape_of(std::string_view value) {
  std::string shape;
  for (const char letter : value) {
    if (!is_digit(letter) || !shape.ends_with('9')) shape += is_digit(letter) ? '9' : letter;
  }
  return shape;
}

/// The commonest value in training, if it is a date and the file writes its dates otherwise.
std::optional<std::string> date_of_other_form(const TableInput::Feature& feature,
                                              const ColumnTally& column) {
  std::array<char, 32> line{};
  std::ifstream(feature.vocabulary).getline(line.data(), line.size());
  std::string value = line.data();
  const std::string shape = shape_of(value);
  const bool is_date = (shape == "9-9-9" || shape == "9/9/9" || shape == "9.9.9") &&
                       value.size() >= std::string_view("1/1/2000").size() &&
                       value.size() <= std::string_view("2000-01-01").size();
  const auto differs = [&](const std::string& example) {
    return shape_of(example) != shape && std::ranges::any_of(example, is_digit);
  };
  if (!is_date || column.examples.empty() || !std::ranges::all_of(column.examples, differs)) {
    return std::nullopt;
  }
  return value;
}

/// The other feature whose values these are. Ids of two columns may overlap by chance, so a header
/// is believed unless that feature's column is all unknown too.
std::optional<std::size_t> true_feature(const TableInput& input, std::size_t feature,
                                        const RowTally& tally) {
  const ColumnTally& column = tally.categorical[feature];
  for (std::size_t other = 0; other < std::min(tally.categorical.size(), kMaxCandidates); ++other) {
    const ColumnTally& theirs = tally.categorical[other];
    const bool is_in_doubt = input.layout().header.empty() || theirs.known == 0;
    if (other == feature || !is_in_doubt || theirs.unknown == 0) continue;
    const auto found = std::ranges::count_if(
        column.examples, [&](const std::string& value) { return input.knows(other, value); });
    if (is_most(static_cast<std::size_t>(found), column)) return other;
  }
  return std::nullopt;
}

}  // namespace

void refuse_misread_column(const TableInput& input, const RowTally& tally) {
  std::size_t tried = 0;
  for (std::size_t i = 0; i < tally.categorical.size() && tried < kMaxCandidates; ++i) {
    const ColumnTally& column = tally.categorical[i];
    if (column.known > 0 || column.unknown < kEnoughValues) continue;
    ++tried;
    const std::string start =
        fmt::format("{}: the model knows no value of the column {}",
                    quote_path(input.layout().path), excerpt(input.categorical()[i].name));
    if (const std::optional<std::string> cause = respelling(input, i, column)) {
      data::refuse("{}, because {}; spell them as in training", start, *cause);
    }
    if (const std::optional<std::string> date =
            date_of_other_form(input.categorical()[i], column)) {
      data::refuse(
          "{}, because the file has dates like {} where the training data had {}; spell them as in "
          "training",
          start, excerpt(column.examples.front()), excerpt(*date));
    }
    if (const std::optional<std::size_t> other = true_feature(input, i, tally)) {
      data::refuse(
          "{}, but knows such as {} from the column {}; give the file a header that names "
          "its columns in their order",
          start, excerpt(column.examples.front()), excerpt(input.categorical()[*other].name));
    }
  }
}

std::vector<std::string> count_unknown_values(const TableInput& input, const RowTally& tally) {
  std::vector<std::string> lines;
  for (std::size_t i = 0; i < tally.categorical.size(); ++i) {
    const ColumnTally& column = tally.categorical[i];
    if (column.unknown == 0) continue;
    if (lines.empty()) lines.emplace_back("Values unknown to the model, and scored as missing:");
    lines.push_back(fmt::format(
        "  {}: {} of {} ({:.1f} %){}", excerpt(input.categorical()[i].name), column.unknown,
        tally.rows, 100 * static_cast<double>(column.unknown) / static_cast<double>(tally.rows),
        column.examples.empty() ? "" : ", such as " + excerpt(column.examples.front())));
  }
  return lines;
}

std::vector<std::string> doubts_about_columns(const TableInput& input, const RowTally& tally) {
  std::vector<std::string> lines;
  const auto say_empty = [&](const TableInput::Feature& feature) {
    if (tally.rows < kEnoughValues) return;
    lines.push_back(fmt::format("every value of the column {} is missing", excerpt(feature.name)));
  };
  for (std::size_t i = 0; i < tally.has_number.size(); ++i) {
    if (!tally.has_number[i]) say_empty(input.numerical()[i]);
  }
  for (std::size_t i = 0; i < tally.categorical.size(); ++i) {
    const ColumnTally& column = tally.categorical[i];
    if (column.known + column.unknown == 0) say_empty(input.categorical()[i]);
    if (column.unknown <= column.known || lines.size() >= kMaxCandidates) continue;
    const std::optional<std::string> cause = respelling(input, i, column);
    if (!cause && column.known > 0) continue;
    lines.push_back(fmt::format("the model knows {} of the column {}{}",
                                column.known == 0 ? "no value" : "few values",
                                excerpt(input.categorical()[i].name),
                                cause ? ": " + *cause : ", so the scores do not depend on it"));
  }
  return lines;
}

}  // namespace roundel::recommender

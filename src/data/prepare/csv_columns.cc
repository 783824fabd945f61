#include "data/prepare/csv_columns.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>

#include "core/arithmetic.h"
#include "core/text.h"
#include "data/real.h"
#include "data/refuse.h"
#include "data/table/cells.h"
#include "data/values.h"

namespace roundel::data {
namespace {

constexpr std::size_t kMedianSample = 65536;
constexpr double kLargest = std::numeric_limits<double>::max();

/// The upper one, if there are two.
double median(std::vector<double>& values) {
  const auto middle = values.begin() + static_cast<std::ptrdiff_t>(values.size() / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

bool MissingMarks::category(std::string_view cell) const {
  return is_missing(cell) || std::ranges::find(extra, cell) != extra.end();
}

bool MissingMarks::number(std::string_view cell) const {
  return is_missing_number(cell) || std::ranges::find(extra, cell) != extra.end();
}

Survey Survey::of(const CsvTables& tables, CsvColumn column, const MissingMarks& missing) {
  Survey survey;
  tables.for_each(column, [&](std::size_t row, std::string_view cell) {
    if (missing.category(cell)) return;
    ++survey.categories;
    if (missing.number(cell)) return;
    ++survey.values;
    const bool has_mark = std::ranges::any_of(cell, [](char c) { return c == '.' || c == ','; });
    const std::optional<double> with_point = parse_number(cell, '.');
    const std::optional<double> with_comma = has_mark ? parse_number(cell, ',') : with_point;
    survey.numbers_with_point += with_point ? 1 : 0;
    survey.numbers_with_comma += with_comma ? 1 : 0;
    if (with_point && with_comma && with_point != with_comma && survey.ambiguous_cell.empty()) {
      survey.ambiguous_cell = cell;
      survey.ambiguous_row = row;
    }
  });
  return survey;
}

bool Survey::is_mostly_numbers() const {
  const std::size_t numbers = std::max(numbers_with_point, numbers_with_comma);
  return (values > 0 && 10 * numbers >= 9 * values) || (numbers >= 4 && numbers + 1 == values);
}

std::optional<char> Survey::evident_decimal() const {
  if (numbers_with_point == numbers_with_comma) return std::nullopt;
  return numbers_with_point > numbers_with_comma ? '.' : ',';
}

Normalization Normalization::fit(const Values& values, std::size_t count) {
  Normalization result;
  const std::size_t stride = std::max<std::size_t>(divide_up(count, kMedianSample), 1);
  std::vector<double> sample;
  std::size_t seen = 0;
  values([&](double x) {
    if (seen++ % stride == 0) sample.push_back(x);
  });
  if (sample.empty()) return result;
  result.centre = median(sample) + 0.0;  // Drops the sign of -0.
  std::erase(sample, result.centre);
  for (double& x : sample) x = std::min(std::abs(x - result.centre), kLargest);
  if (!sample.empty()) result.spread = median(sample);

  // Welford's recurrence.
  double n = 0;
  double squares = 0;
  values([&](double x) {
    const double y = result.compress(x);
    const double step = y - result.mean;
    result.mean += step / ++n;
    squares += step * (y - result.mean);
  });
  if (squares / n > 0) result.deviation = std::sqrt(squares / n);
  return result;
}

double Normalization::compress(double x) const {
  return std::asinh(std::clamp((x - centre) / spread, -kLargest, kLargest));
}

float Normalization::operator()(double x) const {
  return static_cast<float>(
      std::clamp<double>((compress(x) - mean) / deviation, -kLargestHalf, kLargestHalf));
}

LabelClasses::LabelClasses(const CsvTables& tables, CsvColumn column,
                           const std::optional<std::string>& positive)
    : tables_(tables) {
  std::int32_t previous = 0;
  tables.for_each(column, [&](std::size_t row, std::string_view cell) {
    const std::int32_t label = classify(column.file, row, cell);
    ++classes_[static_cast<std::size_t>(label)].count;
    changes_ += std::exchange(previous, label) != label ? 1 : 0;
  });
  if (classes_.size() < 2) {
    refuse("{}: every label is {}, but training needs two classes",
           quote_path(tables.layout(column.file).path), excerpt(name(0)));
  }
  if (first_is_positive(positive)) {
    std::swap(classes_[0], classes_[1]);
    recent_ = {};
  }
}

bool LabelClasses::first_is_positive(const std::optional<std::string>& positive) const {
  const Class& first = classes_[0];
  const Class& second = classes_[1];
  if (positive) {
    const std::string key = label_class(trim(*positive));
    if (key != first.key && key != second.key) {
      refuse("--positive is {}, but the labels are {} and {}", excerpt(*positive),
             excerpt(first.spelling), excerpt(second.spelling));
    }
    return key == first.key;
  }
  const std::optional<double> first_number = parse_real(first.key);
  const std::optional<double> second_number = parse_real(second.key);
  if (first_number && second_number) return *first_number > *second_number;
  return std::tie(first.count, second.key) < std::tie(second.count, first.key);
}

std::int32_t LabelClasses::classify(std::size_t file, std::size_t row, std::string_view cell) {
  if (recent_[0] == cell) return 0;
  if (recent_[1] == cell) return 1;
  const std::string key = label_class(cell);
  if (key.empty()) refuse("{}: the label is missing", tables_.locate(file, row));
  const auto label =
      static_cast<std::size_t>(std::ranges::find(classes_, key, &Class::key) - classes_.begin());
  if (label == 2) {
    refuse("{}: the label {} is neither {} nor {}; a label must have two values",
           tables_.locate(file, row), excerpt(cell), excerpt(name(0)), excerpt(name(1)));
  }
  if (label == classes_.size()) classes_.push_back({.key = key, .spelling = std::string(cell)});
  recent_[label] = cell;
  return static_cast<std::int32_t>(label);
}

bool LabelClasses::is_sorted() const { return 20 * changes_ < std::min(count(0), count(1)); }

}  // namespace roundel::data

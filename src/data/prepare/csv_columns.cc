#include "data/prepare/csv_columns.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/arithmetic.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

constexpr std::size_t kMedianSample = 65536;
/// In fewer rows than this, ids that recur in the data at large may well all differ.
constexpr std::size_t kRowIdRows = 500;
constexpr double kLargest = std::numeric_limits<double>::max();

/// The upper one, if there are two.
double median(std::vector<double>& values) {
  const auto middle = values.begin() + static_cast<std::ptrdiff_t>(values.size() / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
}

bool are_all_distinct(const CsvTables& tables, CsvColumn column, const MissingMarks& missing) {
  std::vector<std::size_t> hashes;
  bool are_distinct = true;
  const auto check = [&] {
    std::ranges::sort(hashes);
    are_distinct = std::ranges::adjacent_find(hashes) == hashes.end();
  };
  tables.for_each(column, [&](std::size_t, std::string_view cell) {
    if (!are_distinct || missing.category(cell)) return;
    hashes.push_back(std::hash<std::string_view>()(cell));
    // At each doubling, so that a column with repeats costs little memory.
    if (std::has_single_bit(hashes.size())) check();
  });
  if (are_distinct) check();
  return are_distinct;
}

}  // namespace

Survey Survey::of(const CsvTables& tables, CsvColumn column, const MissingMarks& missing) {
  Survey survey;
  tables.for_each(column, [&](std::size_t row, std::string_view cell) {
    if (missing.category(cell)) return;
    ++survey.categories;
    if (missing.number(cell)) return;
    ++survey.values;
    if (const std::optional<double> value = survey.decimals.add(cell, row)) {
      survey.identifiers.add(cell, *value, row);
    }
  });
  return survey;
}

bool Survey::is_mostly_numbers() const {
  const std::size_t numbers = std::max(decimals.numbers_with_point, decimals.numbers_with_comma);
  return (values > 0 && 10 * numbers >= 9 * values) || (numbers >= 4 && numbers + 1 == values);
}

KindDecision decide_kind(const CsvTables& tables, CsvColumn column, const std::string& name,
                         const Survey& survey, const MissingMarks& missing) {
  if (survey.categories == 0) return {.reason = "it has no values"};
  const bool has_numbers = survey.is_mostly_numbers();
  // In a file that is sorted by its label, they would give that away.
  if (has_numbers && survey.identifiers.counts_rows(name)) {
    return {.reason = "it numbers the rows; --numerical keeps it"};
  }
  const std::optional<std::string> sign = survey.identifiers.reason(name);
  if (!sign || (!has_numbers && !names_an_id(name))) {
    return {.kind = has_numbers ? ColumnKind::kNumerical : ColumnKind::kCategorical};
  }
  if (const IdentifierSigns::Cell& rounded = survey.identifiers.rounded(); !rounded.text.empty()) {
    refuse("{}: {}, or name it in --ignore", tables.locate(column.file, rounded.row),
           lost_digits(rounded.text, name));
  }
  if (survey.categories >= kRowIdRows && are_all_distinct(tables, column, missing)) {
    return {
        .reason = fmt::format(
            "ids, {}, and each row has its own, so they teach nothing; --categorical keeps them",
            *sign)};
  }
  return {.kind = ColumnKind::kCategorical,
          .reason = has_numbers ? fmt::format("ids, {}; --numerical overrides", *sign) : ""};
}

Normalization fit_normalization(const ColumnValues& values, std::size_t count) {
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

}  // namespace roundel::data

#pragma once

// What the user learns about values that the model has no id for.

#include <string>
#include <vector>

#include "recommender/scoring/table_input.h"

namespace roundel::recommender {

/// Throws UsageError if the model knows no value of a column, but would know them in another
/// spelling or in another column.
void refuse_misread_column(const TableInput& input, const RowTally& tally);

/// A line for each column with unknown values, under a heading.
std::vector<std::string> count_unknown_values(const TableInput& input, const RowTally& tally);

/// A line for each column that has had little or no say in the scores.
std::vector<std::string> doubts_about_columns(const TableInput& input, const RowTally& tally);

}  // namespace roundel::recommender

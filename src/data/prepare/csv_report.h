#pragma once

// What `roundel data csv` tells the user about its decisions.

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "data/prepare/csv_schema.h"
#include "data/prepare/job.h"

namespace roundel::data {

/// Such as ", 3 missing"; nothing for no rows.
std::string remark_on(std::size_t rows, std::string_view what);

/// A line for each column: its kind, its remark and the reason for its kind.
void report_columns(const Job& job, const CsvSchema& schema, std::span<const std::string> remarks);

}  // namespace roundel::data

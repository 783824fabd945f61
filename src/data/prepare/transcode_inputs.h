#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "data/feature_spec.h"
#include "data/prepare/csv_tables.h"

namespace roundel::data {

/// The files of a spec of CSV chunks, and where each feature lies in them: under its name if a file
/// has the features' names in a header, and otherwise in the order of its chunk.
struct TranscodeInputs {
  TranscodeInputs(const FeatureSpec& spec, const std::filesystem::path& directory,
                  const TableFormat& format);

  std::vector<TableLayout> layouts;
  std::map<std::pair<Split, std::string>, CsvColumn> columns;
};

}  // namespace roundel::data

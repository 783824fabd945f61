#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "data/prepare/job.h"

namespace roundel::data {

struct CriteoOptions {
  /// The last supplies the test and validation splits; the others are shuffled together.
  std::vector<std::filesystem::path> files{};
  /// Items "N" for every column and "COLUMN:N" for one of columns 14 to 39.
  std::vector<std::string> frequency_threshold{"15"};
  bool logarithm = true;
  /// As in the published data: the vocabularies count the last file too, and a missing number
  /// becomes 0, like a raw -2.
  bool match_published = false;
  std::uint64_t seed = 0;
};

void prepare_criteo(const Job& job, const CriteoOptions& options);

}  // namespace roundel::data

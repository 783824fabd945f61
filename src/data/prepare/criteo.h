#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/preparation.h"
#include "data/prepare/job.h"
#include "os/text_input.h"

namespace roundel::data {

struct CriteoOptions {
  /// The last supplies the test and validation splits; the others are shuffled together. Files
  /// without labels are left out.
  std::vector<std::filesystem::path> files{};
  Encoding encoding{};
  /// Of a lone file, the share at its end that is the test split; a tenth if unset.
  std::optional<double> test_share{};
  /// Settles the ids and the numbers' transform. The options for those must agree with it.
  std::optional<Preparation> like{};
  /// Items "N" for every column and "COLUMN:N" for one of columns 14 to 39.
  std::vector<std::string> frequency_threshold{"15"};
  bool logarithm = true;
  /// As in the published data: the vocabularies count the last file too, and a missing number
  /// becomes 0, like a raw -2.
  bool match_published = false;
  std::uint64_t seed = 0;
};

void prepare_criteo(const Job& job, CriteoOptions options);

}  // namespace roundel::data

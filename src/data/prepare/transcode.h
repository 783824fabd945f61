#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "data/prepare/job.h"
#include "data/table/hints.h"

namespace roundel::data {

struct TranscodeOptions {
  TableFormat format{};
  std::optional<char> decimal{};
};

/// Converts the CSV files that a spec names, which hold ids and numbers already, to tf_raw data.
void transcode(const Job& job, const std::filesystem::path& input_spec,
               const std::string& output_spec_name, const TranscodeOptions& options = {});

}  // namespace roundel::data

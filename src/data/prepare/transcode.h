#pragma once

#include <filesystem>
#include <string>

#include "data/prepare/job.h"

namespace roundel::data {

/// Converts CSV files that hold ids and numbers already, and that a spec describes, to split
/// binary.
void transcode(const Job& job, const std::filesystem::path& input_spec,
               const std::string& output_spec_name);

}  // namespace roundel::data

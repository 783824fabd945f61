#pragma once

#include <cstdint>

#include "roundel/config.h"

namespace roundel {

/// What all ranks of a job must agree on, as it travels in their greetings.
struct SharedSettings {
  SharedSettings() = default;
  explicit SharedSettings(const Config& config);

  std::uint64_t protocol = 0;
  std::uint64_t staging_bytes = 0;
  std::uint64_t direct_read = 0;
  std::int64_t bucket_bytes = 0;
  std::uint64_t gpu_transport = 0;
  std::uint64_t gpu_staging_bytes = 0;
};

/// Throws MismatchError, naming the setting, if they differ.
void require_same_settings(const SharedSettings& ours, int our_rank, const SharedSettings& theirs,
                           int their_rank);

}  // namespace roundel

#pragma once

#include <unistd.h>

#include <array>
#include <string>

#include "roundel/config.h"

namespace roundel {

inline std::string own_host_name() {
  std::array<char, 65> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// "rank 3", or in a job on several hosts "rank 3 on host b", for messages.
inline std::string name_rank(const Config& config, int rank) {
  std::string name = "rank " + std::to_string(rank);
  if (config.host_names.size() < 2) return name;
  return name + " on host " + config.host_names[config.hosts[rank]];
}

}  // namespace roundel

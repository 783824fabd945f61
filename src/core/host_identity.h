#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include <fmt/core.h>

#include "core/ranks.h"

namespace roundel {

/// Equal for processes that can meet at an abstract socket and count as being on one host. It
/// starts with the host's name and a blank.
inline std::string own_host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  return fmt::format("{} {} {} {}", own_host_name(), boot, network.st_ino, geteuid());
}

}  // namespace roundel

#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace roundel {

struct Cgroup {
  /// It may not exist: a container may see its own group at the mount point, and no other.
  std::filesystem::path folder;
  /// Of version 2, and not 1.
  bool unified = false;
};

/// This process's groups for a controller such as "cpu", each followed by its ancestors. `root` is
/// where /proc and /sys are found.
std::vector<Cgroup> enclosing_cgroups(std::string_view controller,
                                      const std::filesystem::path& root);

}  // namespace roundel

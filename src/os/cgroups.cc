#include "os/cgroups.h"

#include <algorithm>
#include <fstream>
#include <string>

#include "os/words.h"

namespace roundel {

namespace fs = std::filesystem;

std::vector<Cgroup> enclosing_cgroups(std::string_view controller, const fs::path& root) {
  std::vector<Cgroup> found;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string hierarchy;
  std::string controllers;
  std::string path;
  while (std::getline(groups, hierarchy, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    const bool unified = controllers.empty();
    if (!unified && std::ranges::count(split(controllers, ','), controller) == 0) continue;
    const fs::path mount = unified ? root / "sys/fs/cgroup" : root / "sys/fs/cgroup" / controller;
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      found.push_back({.folder = mount / group, .unified = unified});
      if (group.empty()) break;
    }
  }
  return found;
}

}  // namespace roundel

#include "os/cpu_quota.h"

#include <fstream>

#include "os/cgroups.h"

namespace roundel {
namespace {

namespace fs = std::filesystem;

// No limit is written "max" in version 2 and -1 in version 1.
std::optional<double> quota_of_group(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (std::ifstream limit(group / "cpu.max"); limit) {
    limit >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

}  // namespace

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  for (const Cgroup& group : enclosing_cgroups("cpu", root)) {
    const auto quota = quota_of_group(group.folder);
    if (quota && (!tightest || *quota < *tightest)) tightest = quota;
  }
  return tightest;
}

}  // namespace roundel

#include "recommender/run/resources.h"

#include <sched.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <fstream>
#include <limits>
#include <optional>
#include <string_view>
#include <thread>

#include <fmt/core.h>

#include "core/environment.h"
#include "os/cgroups.h"
#include "os/cpu_quota.h"
#include "os/file.h"
#include "recommender/run/job.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;

/// Containers on one machine have different host names, but the same boot id.
std::string on_this_host(std::string_view key) {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return fmt::format("{} {}", boot_id, key);
}

/// The number after `name`, in a file whose lines each start with a name.
std::optional<double> read_field(const fs::path& file, std::string_view name) {
  std::ifstream lines(file);
  std::string word;
  double value = 0;
  while (lines >> word >> value) {
    if (word == name) return value;
    lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return std::nullopt;
}

// The page cache is not counted as used, since it gives way.
std::optional<Limit> limit_of_group(const fs::path& group, bool unified) {
  const fs::path file = group / (unified ? "memory.max" : "memory.limit_in_bytes");
  double limit = 0;
  struct stat status{};
  if (!(std::ifstream(file) >> limit) || stat(group.c_str(), &status) != 0) return std::nullopt;
  const double used = read_field(group / "memory.stat", unified ? "anon" : "total_rss").value_or(0);
  return Limit{.key = fmt::format("cgroup {} {}", unified, status.st_ino),
               .description = fmt::format("the limit in {} leaves", quote_path(file)),
               .bytes = std::max(0.0, limit - used)};
}

}  // namespace

std::size_t threads_available(const Group& group) {
  cpu_set_t cpus{};
  const double allowed = sched_getaffinity(0, sizeof(cpus), &cpus) == 0
                             ? CPU_COUNT(&cpus)
                             : static_cast<int>(std::thread::hardware_concurrency());
  const std::string_view mask(reinterpret_cast<const char*>(&cpus), sizeof(cpus));
  const std::vector<double> sharers = sum_by_key(group, {on_this_host(mask), on_this_host("")}, 1);

  if (const auto setting = Environment::of_this_process().get("OMP_NUM_THREADS")) {
    std::size_t count = 0;
    std::from_chars(setting->value.data(), setting->value.data() + setting->value.size(), count);
    if (count > 0) return std::min(count, static_cast<std::size_t>(allowed));
  }
  double share = allowed / sharers[0];
  if (const auto quota = cpu_quota()) share = std::min(share, std::ceil(*quota) / sharers[1]);
  return std::max<std::size_t>(1, static_cast<std::size_t>(share));
}

std::vector<Limit> memory_limits(const fs::path& root) {
  std::vector<Limit> limits;
  if (const auto kibibytes = read_field(root / "proc/meminfo", "MemAvailable:")) {
    limits.push_back({.key = "memory", .description = "the host has", .bytes = *kibibytes * 1024});
  }
  for (const auto& [folder, unified] : enclosing_cgroups("memory", root)) {
    if (const auto limit = limit_of_group(folder, unified)) limits.push_back(*limit);
  }
  return limits;
}

Limit disk_limit(const fs::path& directory) {
  struct stat status{};
  struct statvfs space{};
  if (stat(directory.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      statvfs(directory.c_str(), &space) != 0) {
    throw UsageError(fmt::format("{} is not a directory", quote_path(directory)));
  }
  return {.key = fmt::format("disk {}", status.st_dev),
          .description = fmt::format("the disk of {} has", quote_path(directory)),
          // Some file systems over object stores report no size at all.
          .bytes = space.f_blocks == 0
                       ? std::numeric_limits<double>::infinity()
                       : static_cast<double>(space.f_bavail) * static_cast<double>(space.f_frsize)};
}

void require_room(const Group& group, const std::vector<Limit>& limits, double bytes,
                  const std::string& remedy) {
  std::vector<std::string> keys(limits.size());
  std::ranges::transform(limits, keys.begin(), on_this_host, &Limit::key);
  const std::vector<double> needed = sum_by_key(group, keys, bytes);
  const std::vector<double> ranks = sum_by_key(group, keys, 1);
  agree(group, [&] {
    for (std::size_t i = 0; i < limits.size(); ++i) {
      if (needed[i] <= limits[i].bytes) continue;
      const std::string who = ranks[i] == 1 ? fmt::format("rank {} needs", group.rank())
                                            : fmt::format("{} ranks on the host of rank {} need",
                                                          ranks[i], group.rank());
      throw UsageError(fmt::format("the model does not fit: {} {}, but {} only {} free. {}", who,
                                   format_bytes(needed[i]), limits[i].description,
                                   format_bytes(limits[i].bytes), remedy));
    }
  });
}

std::string format_bytes(double bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  std::size_t unit = 0;
  bytes /= 1024;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.2f} {}", bytes, kUnits[unit]);
}

}  // namespace roundel::recommender

#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include <fmt/format.h>

#include "cli/doctor/checks.h"
#include "core/text.h"
#include "launch/local/placement.h"
#include "os/cpu_quota.h"

namespace roundel::cli::doctor {
namespace {

constexpr double kGibibyte = 1 << 30;

/// What follows the colon on the first line that starts with `key`.
std::string cpu_fact(std::string_view key) {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (line.starts_with(key)) return std::string(trim(line.substr(line.find(':') + 1)));
  }
  return {};
}

std::string size_of(double bytes) {
  return bytes >= kGibibyte ? fmt::format("{:.1f} GiB", bytes / kGibibyte)
                            : fmt::format("{:.3g} MiB", bytes / (1 << 20));
}

void check_cpu(Findings& findings) {
  const launch::Domain machine = launch::usable_topology();
  const std::string model = cpu_fact("model name");
  std::string text =
      fmt::format("{}{}cores: {}, CPUs: {}", model, model.empty() ? "" : "; ",
                  launch::divide_cpus(machine, 1).threads, launch::format_cpus(machine.cpus));
  if (const auto quota = cpu_quota()) text += fmt::format(", quota: {:.3g}", *quota);
  Findings::works("CPU", text);

  const std::string x86 = cpu_fact("flags");
  const Words all = split(x86.empty() ? cpu_fact("Features") : x86, ' ');
  Words useful{"avx2",     "fma",   "f16c", "avx512f", "avx512_bf16", "avx512_vnni",
               "amx_bf16", "asimd", "sve",  "sve2",    "bf16"};
  std::erase_if(useful,
                [&](const std::string& name) { return std::ranges::count(all, name) == 0; });
  if (!x86.empty() && std::ranges::count(useful, "avx2") == 0) {
    findings.warn("CPU features", "there is no AVX2, so reductions and frameworks run slowly",
                  "in a virtual machine, pass the host's CPU type through");
  } else {
    Findings::works("CPU features", fmt::format("{}", fmt::join(useful, " ")));
  }
}

struct Limit {
  std::string_view name;
  int resource;
  char ulimit_flag;
  bool is_size;
  /// Below this, `trouble` is likely.
  rlim_t enough;
  std::string_view trouble;
};

void check_limits(Findings& findings) {
  std::error_code absent;
  const bool has_rdma = !std::filesystem::is_empty("/sys/class/infiniband", absent) && !absent;
  const std::array limits{
      Limit{"Open files", RLIMIT_NOFILE, 'n', false, 1024,
            "a rank needs one for each other rank of its host, besides its data"},
      Limit{"Processes", RLIMIT_NPROC, 'u', false, 1024,
            "threads count too, and a framework starts dozens in each rank"},
      Limit{"File size", RLIMIT_FSIZE, 'f', true, RLIM_INFINITY,
            "it also bounds checkpoints and shared memory"},
      Limit{"Address space", RLIMIT_AS, 'v', true, RLIM_INFINITY,
            "frameworks reserve far more than they use"},
      Limit{"Locked memory", RLIMIT_MEMLOCK, 'l', true, has_rdma ? RLIM_INFINITY : 0,
            "MPI and NCCL lock their buffers for InfiniBand"},
  };
  for (const Limit& limit : limits) {
    rlimit value{};
    getrlimit(limit.resource, &value);
    std::string text = limit.is_size ? size_of(static_cast<double>(value.rlim_cur))
                                     : std::to_string(value.rlim_cur);
    if (value.rlim_cur == RLIM_INFINITY) text = "unlimited";
    if (value.rlim_cur >= limit.enough) {
      Findings::works(limit.name, text);
      continue;
    }
    findings.warn(limit.name, fmt::format("{}; {}", text, limit.trouble),
                  fmt::format("`ulimit -{} {}`, or raise it in /etc/security/limits.conf",
                              limit.ulimit_flag, limit.is_size ? "unlimited" : "65536"));
  }
}

void check_memory(Findings& findings) {
  const auto bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  std::string text = size_of(bytes);
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    double allowed = 0;
    if (std::ifstream(file) >> allowed && allowed < bytes) {
      text += ", of which this container may use " + size_of(allowed);
    }
  }
  Findings::works("Memory", text);

  struct statvfs shared{};
  if (statvfs("/dev/shm", &shared) != 0) return Findings::absent("/dev/shm", "there is none");
  const auto free = static_cast<double>(shared.f_bavail * shared.f_frsize);
  if (free >= kGibibyte / 2) return Findings::works("/dev/shm", size_of(free) + " free");
  findings.warn("/dev/shm",
                size_of(free) + " free; Roundel needs none, but MPI and PyTorch's loaders do",
                "start the container with --shm-size=8g, or `mount -o remount,size=8g /dev/shm`");
}

}  // namespace

void check_machine(Findings& findings) {
  check_cpu(findings);
  check_memory(findings);
  check_limits(findings);
}

}  // namespace roundel::cli::doctor

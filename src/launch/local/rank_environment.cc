#include "launch/local/rank_environment.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <string_view>

#include <fmt/format.h>

#include "launch/process.h"

namespace roundel::launch {
namespace {

using Variables = Environment::Variables;

constexpr std::array<std::string_view, 4> kThreadCounts{
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
};

/// A pattern that ends with "*" stands for every name that starts so.
bool matches_any(std::string_view name, std::initializer_list<std::string_view> patterns) {
  return std::ranges::any_of(patterns, [&](std::string_view pattern) {
    return pattern.ends_with('*') ? name.starts_with(pattern.substr(0, pattern.size() - 1))
                                  : name == pattern;
  });
}

bool is_identity(std::string_view name) {
  if (matches_any(name, {"ROUNDEL_*", "HOROVOD_*"})) {
    return matches_any(name.substr(name.find('_') + 1),
                       {"JOB_ID", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK",
                        "CROSS_SIZE", "HOSTNAME", "PARENT_RANK", "SUPERVISED", "REPORT_SOCKET"});
  }
  return matches_any(name, {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK",
                            "GROUP_WORLD_SIZE", "NODE_RANK", "ROLE_RANK", "ROLE_WORLD_SIZE",
                            "TORCHELASTIC_*", "OMPI_COMM_WORLD_*", "PMIX_NAMESPACE", "PMIX_RANK",
                            "PMI_*", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_*"});
}

/// OpenMP allows a list, whose first number is for the outermost level.
std::optional<int> thread_count(const Environment& user, std::string_view variable) {
  const auto setting = user.get(variable);
  if (!setting) return std::nullopt;
  const std::string& text = setting->value;
  int count = 0;
  std::from_chars(text.data() + std::min(text.size(), text.find_first_not_of(' ')),
                  text.data() + text.size(), count);
  return count > 0 ? std::optional(count) : std::nullopt;
}

bool mentions(const Environment& user, std::string_view variable, std::string_view word) {
  const auto setting = user.get(variable);
  return setting && strcasestr(setting->value.c_str(), std::string(word).c_str()) != nullptr;
}

/// The variable, if any, that pins OpenMP's threads to CPUs by number, whatever the process's mask.
std::optional<std::string_view> absolute_affinity(const Environment& user) {
  if (user.get("GOMP_CPU_AFFINITY")) return "GOMP_CPU_AFFINITY";
  if (const auto places = user.get("OMP_PLACES");
      places && places->value.find_first_of("{0123456789") < places->value.find('(')) {
    return "OMP_PLACES";
  }
  if (mentions(user, "KMP_AFFINITY", "proclist") || mentions(user, "KMP_AFFINITY", "norespect")) {
    return "KMP_AFFINITY";
  }
  return std::nullopt;
}

/// Whether OpenMP pins threads from the start of the process's mask, as "compact" or "cores" do.
/// Unbound ranks would then all pick the same CPUs.
bool has_relative_affinity(const Environment& user) {
  return user.get("OMP_PLACES") ||
         (user.get("OMP_PROC_BIND") && !mentions(user, "OMP_PROC_BIND", "false")) ||
         std::ranges::any_of(std::array{"compact", "scatter", "balanced"}, [&](const char* type) {
           return mentions(user, "KMP_AFFINITY", type);
         });
}

void add_thread_counts(const Environment& user, int threads, Variables& variables) {
  // MKL, OpenBLAS and PyTorch prefer their own variable to OMP_NUM_THREADS, so a default of ours in
  // one of those would override the user's.
  const int count = thread_count(user, "OMP_NUM_THREADS").value_or(threads);
  for (const std::string_view variable : kThreadCounts) {
    variables.emplace(variable, std::to_string(count));
  }
  variables.emplace("TF_NUM_INTEROP_THREADS", std::to_string(threads));
}

// By default glibc returns a large block to the kernel when it is freed, and each step pays a page
// fault for every 4 KiB of its tensors.
void add_allocator_settings(const Environment& user, int threads, const std::string& glibc_version,
                            Variables& variables) {
  const auto tunable = [&](std::string_view name) {
    return mentions(user, "GLIBC_TUNABLES", fmt::format("glibc.malloc.{}=", name));
  };
  if (!tunable("mmap_threshold") && !tunable("mmap_max") && !user.get("MALLOC_MMAP_THRESHOLD_") &&
      !user.get("MALLOC_MMAP_MAX_")) {
    // Earlier versions ignore a threshold above 32 MiB.
    if (strverscmp(glibc_version.c_str(), "2.35") >= 0) {
      variables.emplace("MALLOC_MMAP_THRESHOLD_", std::to_string(1ULL << 30U));
    } else {
      variables.emplace("MALLOC_MMAP_MAX_", "0");
    }
  }
  if (!tunable("trim_threshold")) {
    variables.emplace("MALLOC_TRIM_THRESHOLD_", std::to_string(4ULL << 30U));
  }
  // Other threads than the main one allocate from heaps of 64 MiB, which are unmapped once empty
  // unless the pad is as large, and which no larger block fits. On one core, where threads do not
  // compete for the allocator's lock, they can all use the main heap.
  if (!tunable("top_pad")) variables.emplace("MALLOC_TOP_PAD_", std::to_string(64U << 20U));
  if (threads == 1 && !tunable("arena_max")) variables.emplace("MALLOC_ARENA_MAX", "1");
}

}  // namespace

Variables identity_variables(const Placement& placement, const std::string& job_id,
                             const std::string& hostname) {
  Variables variables;
  if (!job_id.empty()) variables["ROUNDEL_JOB_ID"] = job_id;
  for (const std::string prefix : {"ROUNDEL_", "HOROVOD_"}) {
    if (job_id.empty() && prefix == "ROUNDEL_") continue;
    variables[prefix + "RANK"] = std::to_string(placement.rank);
    variables[prefix + "SIZE"] = std::to_string(placement.size);
    variables[prefix + "LOCAL_RANK"] = std::to_string(placement.local_rank);
    variables[prefix + "LOCAL_SIZE"] = std::to_string(placement.local_size);
    variables[prefix + "CROSS_RANK"] = std::to_string(placement.cross_rank);
    variables[prefix + "CROSS_SIZE"] = std::to_string(placement.cross_size);
    variables[prefix + "HOSTNAME"] = hostname;
  }
  return variables;
}

Variables torchrun_variables(const Placement& placement, std::span<const int> slots) {
  int host = 0;
  for (int end = slots.front(); end <= placement.rank && host + 1 < std::ssize(slots);) {
    end += slots[++host];
  }
  return {
      {"RANK", std::to_string(placement.rank)},
      {"WORLD_SIZE", std::to_string(placement.size)},
      {"LOCAL_RANK", std::to_string(placement.local_rank)},
      {"LOCAL_WORLD_SIZE", std::to_string(placement.local_size)},
      {"GROUP_RANK", std::to_string(host)},
      {"GROUP_WORLD_SIZE", std::to_string(slots.size())},
  };
}

Variables without_identity(Variables variables) {
  if (variables.contains("RANK")) {
    variables.erase("MASTER_ADDR");
    variables.erase("MASTER_PORT");
  }
  std::erase_if(variables, [](const auto& entry) { return is_identity(entry.first); });
  return variables;
}

Environment environment_with(Variables added, const Environment& environment) {
  added.merge(without_identity(environment.variables()));
  return Environment(std::move(added));
}

bool is_forwarded(std::string_view name) {
  const auto is_plain = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' ||
           letter == '.' || letter == '-';
  };
  // mpirun passes on its own parameters by itself, and the scheduler sets its own on each host.
  return name.find_first_not_of('-') == 0 && std::ranges::all_of(name, is_plain) &&
         !name.ends_with("CUDA_VISIBLE_DEVICES") &&
         !matches_any(
             name, {"_", "OLDPWD", "SHLVL", "HOSTNAME", "DISPLAY", "SSH_*", "XDG_SESSION_*",
                    "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "ROCR_VISIBLE_DEVICES",
                    "HIP_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL",
                    "ZE_AFFINITY_MASK", "ROUNDEL_SSH_*", "SLURM*", "OMPI_*", "PMIX_*", "PRTE_*"});
}

Variables python_variables(const Environment& user) {
  const std::filesystem::path package = this_executable().parent_path().parent_path();
  std::error_code ignored;
  if (!std::filesystem::is_directory(package / "aliases", ignored)) return {};
  const std::string ours = fmt::format("{0}/aliases:{0}/startup", package.string());
  const auto inherited = user.get("PYTHONPATH");
  return {{"PYTHONPATH", inherited ? ours + ":" + inherited->value : ours}};
}

Variables tuning_variables(const Environment& user, int threads, const std::string& glibc_version) {
  Variables variables;
  add_thread_counts(user, threads, variables);
  add_allocator_settings(user, threads, glibc_version, variables);
  variables.emplace("PYTHONUNBUFFERED", "1");
  std::erase_if(variables, [&](const auto& entry) { return user.get(entry.first).has_value(); });
  return variables;
}

std::optional<std::string> reason_not_to_bind(const Environment& user, const CpuShares& shares) {
  if (shares.cpus.empty()) return "there are more ranks than CPUs";
  if (const auto variable = absolute_affinity(user)) {
    return fmt::format("{} chooses the CPUs", *variable);
  }
  if (has_relative_affinity(user)) return std::nullopt;
  const auto smallest = std::ssize(*std::ranges::min_element(shares.cpus, {}, &CpuList::size));
  for (const std::string_view variable : kThreadCounts) {
    if (const auto count = thread_count(user, variable); count && *count > smallest) {
      return fmt::format("{}={} is more than a rank's share of the CPUs, {}", variable, *count,
                         smallest);
    }
  }
  return std::nullopt;
}

}  // namespace roundel::launch

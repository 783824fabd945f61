#include "core/config.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <limits>
#include <set>

#include <fmt/ranges.h>

#include "core/launchers.h"
#include "core/settings.h"
#include "roundel/store.h"

namespace roundel {
namespace {

constexpr std::size_t kMinStagingBytes = 256;
constexpr std::size_t kMaxStagingBytes = std::size_t{1} << 30;
constexpr std::size_t kMaxJobIdBytes = 256;

// Horovod's settings that tune what Roundel does not have, or always does.
constexpr std::array<std::string_view, 23> kIdleSettings{
    "ADASUM_MPI_CHUNK_SIZE",
    "AUTOTUNE",
    "AUTOTUNE_BAYES_OPT_MAX_SAMPLES",
    "AUTOTUNE_GAUSSIAN_PROCESS_NOISE",
    "AUTOTUNE_LOG",
    "AUTOTUNE_STEPS_PER_SAMPLE",
    "AUTOTUNE_WARMUP_SAMPLES",
    "BATCH_D2D_MEMCOPIES",
    "CACHE_CAPACITY",
    "CCL_CACHE",
    "CONTROLLER",
    "CPU_OPERATIONS",
    "CYCLE_TIME",
    "DISABLE_GROUP_FUSION",
    "DISABLE_NVTX_RANGES",
    "DYNAMIC_PROCESS_SETS",
    "ENABLE_ASYNC_COMPLETION",
    "ENABLE_XLA_OPS",
    "GLOO_TIMEOUT_SECONDS",
    "HIERARCHICAL_ALLGATHER",
    "HIERARCHICAL_ALLREDUCE",
    "NUM_NCCL_STREAMS",
    "TORUS_ALLREDUCE",
};

void read_idle_settings(const Environment& environment, Config& config) {
  if (const auto found = environment.setting("CONTROLLER")) parse_choice(*found, {"mpi", "gloo"});
  if (const auto found = environment.setting("CPU_OPERATIONS")) {
    if (parse_choice(*found, {"mpi", "gloo", "ccl"}) == 2) {
      throw UsageError(
          fmt::format("{}='{}' asks for oneCCL, which Roundel does not offer; unset it",
                      found->variable, found->value));
    }
  }
  for (const std::string_view suffix : kIdleSettings) {
    if (const auto found = environment.setting(suffix)) {
      config.idle_settings.push_back(found->variable);
    }
  }
}

std::vector<int> parse_cpus(const Environment::Setting& setting) {
  std::vector<int> cpus;
  for (std::size_t begin = 0; begin <= setting.value.size();) {
    const std::size_t end = std::min(setting.value.find(',', begin), setting.value.size());
    cpus.push_back(
        parse_number({"an item of " + setting.variable, setting.value.substr(begin, end - begin)},
                     0, CPU_SETSIZE - 1));
    begin = end + 1;
  }
  return cpus;
}

void read_stall_settings(const Environment& environment, Config& config) {
  if (const auto found = environment.setting("STALL_CHECK_TIME_SECONDS")) {
    config.stall_warning = parse_seconds(*found);
  }
  if (const auto found = environment.setting("STALL_SHUTDOWN_TIME_SECONDS")) {
    config.stall_shutdown = parse_seconds(*found);
    if (config.stall_shutdown.count() > 0 && config.stall_shutdown < config.stall_warning) {
      config.stall_shutdown = {};
      config.idle_settings.push_back(found->variable + ", being below the warning time,");
    }
  }
  if (const auto found = environment.setting("STALL_CHECK_DISABLE")) {
    if (parse_switch(*found)) config.stall_warning = config.stall_shutdown = {};
  }
}

void read_diagnostic_settings(const Environment& environment, Config& config) {
  if (const auto found = environment.setting("PEER_TIMEOUT")) {
    config.peer_timeout = parse_seconds(*found);
  }
  // Horovod needs that word in order to allow `start_timeline`.
  if (const auto found = environment.setting("TIMELINE"); found && found->value != "DYNAMIC") {
    config.timeline = found->value;
  }
  if (const auto found = environment.setting("TIMELINE_MARK_CYCLES")) {
    config.timeline_marks_cycles = parse_switch(*found);
  }
  if (const auto found = environment.get("ROUNDEL_SUMMARY")) config.summary = parse_switch(*found);
  if (const auto found = environment.get("ROUNDEL_CHECK_REPLICAS")) {
    config.check_replicas = parse_switch(*found);
  }
  if (const auto found = environment.get("ROUNDEL_REPORT_SOCKET")) {
    config.report_socket = found->value;
  }
}

void read_gpu_settings(const Environment& environment, Config& config) {
  if (const auto found = environment.get("ROUNDEL_GPU_TRANSPORT")) {
    config.gpu_transport = static_cast<GpuTransport>(parse_choice(*found, {"auto", "ipc", "host"}));
  }
  if (const auto found = environment.get("ROUNDEL_GPU_STAGING_BYTES")) {
    config.gpu_staging_bytes = parse_number(*found, kMinStagingBytes, kMaxStagingBytes);
  }
}

void validate_staging(std::string_view name, std::size_t bytes) {
  if (bytes >= kMinStagingBytes && bytes <= kMaxStagingBytes) return;
  throw UsageError(fmt::format("{} is {} but must be from {} to {}", name, bytes, kMinStagingBytes,
                               kMaxStagingBytes));
}

void validate_members(const Config& config) {
  const std::set<int> distinct(config.members.begin(), config.members.end());
  if (distinct.empty()) return;
  if (distinct.size() < config.members.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= config.placement.size) {
    throw UsageError(fmt::format("a job needs different ranks from 0 to {}, not {}",
                                 config.placement.size - 1, config.members));
  }
}

void read_settings(const Environment& environment, Config& config) {
  read_stall_settings(environment, config);
  read_diagnostic_settings(environment, config);
  read_idle_settings(environment, config);
  read_gpu_settings(environment, config);
  if (const auto found = environment.get("ROUNDEL_STAGING_BYTES")) {
    config.staging_bytes = parse_number(*found, kMinStagingBytes, kMaxStagingBytes);
  }
  if (const auto found = environment.get("ROUNDEL_DIRECT_READ")) {
    config.direct_read = static_cast<DirectRead>(parse_choice(*found, {"auto", "never", "always"}));
  }
  if (const auto found = environment.get("ROUNDEL_MPI_LIBRARY")) config.mpi_library = found->value;
  if (const auto found = environment.setting("MPI_THREADS_DISABLE")) {
    config.mpi_threads = !parse_switch(*found);
  }
  if (const auto found = environment.setting("FUSION_THRESHOLD")) {
    config.bucket_bytes =
        parse_number<std::int64_t>(*found, 0, std::numeric_limits<std::int64_t>::max());
  }
  if (const auto found = environment.setting("THREAD_AFFINITY")) {
    config.progress_cpus = parse_cpus(*found);
  }
  if (const auto found = environment.setting("START_TIMEOUT")) {
    config.start_timeout = parse_seconds(*found);
  }
  if (const auto found = environment.setting("LOG_LEVEL")) {
    config.log_level = static_cast<LogLevel>(
        parse_choice(*found, {"trace", "debug", "info", "warning", "error", "fatal"}));
  }
  if (const auto found = environment.setting("LOG_HIDE_TIME")) {
    config.log_time = !parse_switch(*found);
  }
}

}  // namespace

Config parse_config(const Environment& environment) {
  Config config;
  read_launcher(environment, config);
  read_settings(environment, config);
  return config;
}

void validate(const Config& config) {
  const Placement& placement = config.placement;
  if (placement.rank < 0 || placement.rank >= placement.size) {
    throw UsageError(fmt::format("rank {} is not in a job of {}", placement.rank, placement.size));
  }
  if (config.store && !config.members.empty()) {
    throw UsageError("a job that meets through a store has all the store's ranks, and no members");
  }
  const bool can_meet = config.store || !config.job_id.empty() || provides_mpi(config.launcher);
  if ((placement.size > 1 && !can_meet) || config.job_id.size() > kMaxJobIdBytes) {
    throw UsageError(fmt::format("a job of several ranks needs an id of 1 to {} bytes, not {}",
                                 kMaxJobIdBytes, config.job_id.size()));
  }
  validate_staging("staging_bytes", config.staging_bytes);
  validate_staging("gpu_staging_bytes", config.gpu_staging_bytes);
  validate_members(config);
}

Config Config::from_environment() { return parse_config(Environment::of_this_process()); }

Config Config::from_environment(std::shared_ptr<Store> store, int rank, int size) {
  if (!store) throw UsageError("ranks cannot meet through a null store");
  Config config;
  config.placement = {.rank = rank, .size = size};
  config.start_timeout = store->timeout().value_or(config.start_timeout);
  config.store = std::move(store);
  read_settings(Environment::of_this_process(), config);
  config.report_socket.clear();  // Whoever listens there knows other ranks by these numbers.
  return config;
}

}  // namespace roundel

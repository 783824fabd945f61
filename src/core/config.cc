#include "core/config.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "roundel/errors.h"

namespace roundel {
namespace {

using Setting = Environment::Setting;

constexpr std::size_t kMinStagingBytes = 256;
constexpr std::size_t kMaxStagingBytes = std::size_t{1} << 30;
constexpr std::size_t kMaxJobIdBytes = 256;
constexpr int kMaxRanks = 1 << 24;
constexpr int kMaxSeconds = 100'000'000;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

template <typename Number>
Number parse_number(const Setting& setting, Number least, Number most) {
  const std::string_view text = trimmed(setting.value);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() ||
      !(value >= least && value <= most)) {
    throw UsageError(
        fmt::format("{}='{}' must be a {} from {} to {}", setting.variable, setting.value,
                    std::is_integral_v<Number> ? "whole number" : "number", least, most));
  }
  return value;
}

std::chrono::milliseconds parse_seconds(const Setting& setting) {
  return std::chrono::milliseconds(
      static_cast<std::int64_t>(std::ceil(1000 * parse_number<double>(setting, 0, kMaxSeconds))));
}

/// `choices` are in lower case, in the order of the enumeration.
template <typename Enum>
Enum parse_choice(const Setting& setting, std::initializer_list<std::string_view> choices) {
  std::string word(trimmed(setting.value));
  for (char& letter : word) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  const auto* found = std::ranges::find(choices, word);
  if (found == choices.end()) {
    throw UsageError(fmt::format("{}='{}' must be one of {}", setting.variable, setting.value,
                                 fmt::join(choices, ", ")));
  }
  return static_cast<Enum>(found - choices.begin());
}

struct LauncherVariables {
  std::string_view job_id;
  std::string_view rank;
  std::string_view size;
  std::string_view local_size;
};

// Innermost first: `roundel run` inside an mpirun job starts a job of its own.
constexpr std::array kLaunchers{
    LauncherVariables{"ROUNDEL_JOB_ID", "ROUNDEL_RANK", "ROUNDEL_SIZE", "ROUNDEL_LOCAL_SIZE"},
    LauncherVariables{"PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                      "OMPI_COMM_WORLD_LOCAL_SIZE"},
};

// Under any other launcher each process would take itself for rank 0 of 1 and train alone.
constexpr std::array<std::string_view, 4> kUnsupportedSizes{
    "HOROVOD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "LOCAL_WORLD_SIZE"};

void read_placement(const Environment& environment, Config& config) {
  for (const LauncherVariables& launcher : kLaunchers) {
    const auto size = environment.get(launcher.size);
    if (!size) continue;
    const auto required = [&](std::string_view variable) {
      if (auto found = environment.get(variable)) return *found;
      throw UsageError(fmt::format("{} is set but {} is not; start the job with `roundel run`",
                                   launcher.size, variable));
    };
    Placement& placement = config.placement;
    placement.size = placement.local_size = parse_number(*size, 1, kMaxRanks);
    placement.rank = placement.local_rank =
        parse_number(required(launcher.rank), 0, placement.size - 1);
    if (const auto local_size = environment.get(launcher.local_size)) {
      placement.local_size = parse_number(*local_size, 1, placement.size);
    }
    if (placement.size > 1) config.job_id = required(launcher.job_id).value;
    return;
  }
  for (const std::string_view variable : kUnsupportedSizes) {
    const auto size = environment.get(variable);
    if (size && parse_number(*size, 1, kMaxRanks) > 1) {
      throw UsageError(
          fmt::format("{}={} comes from a launcher that Roundel does not support; start the job "
                      "with `roundel run` or Open MPI's mpirun",
                      variable, size->value));
    }
  }
}

}  // namespace

Config parse_config(const Environment& environment) {
  Config config;
  read_placement(environment, config);
  if (const auto found = environment.get("ROUNDEL_STAGING_BYTES")) {
    config.staging_bytes = parse_number(*found, kMinStagingBytes, kMaxStagingBytes);
  }
  if (const auto found = environment.get("ROUNDEL_DIRECT_READ")) {
    config.direct_read = parse_choice<DirectRead>(*found, {"auto", "never", "always"});
  }
  if (const auto found = environment.setting("START_TIMEOUT")) {
    config.start_timeout = parse_seconds(*found);
  }
  if (const auto found = environment.setting("STALL_CHECK_TIME_SECONDS")) {
    config.stall_warning = parse_seconds(*found);
  }
  if (const auto found = environment.setting("STALL_CHECK_DISABLE")) {
    if (parse_number(*found, 0, std::numeric_limits<int>::max()) > 0) config.stall_warning = {};
  }
  if (const auto found = environment.setting("LOG_LEVEL")) {
    config.log_level =
        parse_choice<LogLevel>(*found, {"trace", "debug", "info", "warning", "error", "fatal"});
  }
  return config;
}

void validate(const Config& config) {
  const Placement& placement = config.placement;
  if (placement.rank < 0 || placement.rank >= placement.size) {
    throw UsageError(fmt::format("rank {} is not in a job of {}", placement.rank, placement.size));
  }
  if (placement.local_size != placement.size || placement.local_rank != placement.rank) {
    throw UsageError(fmt::format(
        "Roundel runs on one host, but rank {} of {} is local rank {} of {} on this one",
        placement.rank, placement.size, placement.local_rank, placement.local_size));
  }
  if (placement.local_size > kMaxRanksPerHost) {
    throw UsageError(fmt::format("{} ranks on one host is above the limit of {}",
                                 placement.local_size, kMaxRanksPerHost));
  }
  if ((placement.size > 1 && config.job_id.empty()) || config.job_id.size() > kMaxJobIdBytes) {
    throw UsageError(fmt::format("a job of several ranks needs an id of 1 to {} bytes, not {}",
                                 kMaxJobIdBytes, config.job_id.size()));
  }
  if (config.staging_bytes < kMinStagingBytes || config.staging_bytes > kMaxStagingBytes) {
    throw UsageError(fmt::format("staging_bytes is {} but must be from {} to {}",
                                 config.staging_bytes, kMinStagingBytes, kMaxStagingBytes));
  }
}

Config Config::from_environment() { return parse_config(Environment::of_this_process()); }

}  // namespace roundel

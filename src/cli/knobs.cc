#include "cli/knobs.h"

#include <array>
#include <charconv>
#include <cmath>

#include <fmt/format.h>

#include "core/config.h"
#include "core/text.h"
#include "os/words.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

using enum Knob::Kind;

constexpr int kLargestNumber = 100'000'000;

constexpr auto kKnobs = std::to_array<Knob>({
    {"start-timeout", "", kNumber, "START_TIMEOUT",
     "Seconds for the hosts to answer, and for ranks to meet in init()"},
    {"peer-timeout", "", kNumber, "PEER_TIMEOUT",
     "Seconds of silence after which a rank counts as frozen or cut off"},
    {"summary", "", kSwitch, "SUMMARY",
     "End with each rank's time in computing, waiting and transferring"},
    {"timeline-filename", "timeline.filename", kText, "TIMELINE",
     "Write a trace of all ranks, which Perfetto opens, to this file"},
    {"timeline-mark-cycles", "timeline.mark_cycles", kSwitch, "TIMELINE_MARK_CYCLES",
     "Mark in it each round in which ranks agree on what to run"},
    {"fusion-threshold-mb", "params.fusion_threshold_mb", kMegabytes, "FUSION_THRESHOLD",
     "MiB of gradients that cross hosts together"},
    {"stall-check", "stall_check.enabled", kNegatedSwitch, "STALL_CHECK_DISABLE",
     "Warn of ranks that keep others waiting; or --no-stall-check"},
    {"stall-check-warning-time-seconds", "stall_check.warning_time_seconds", kNumber,
     "STALL_CHECK_TIME_SECONDS", "How long they may do so"},
    {"stall-check-shutdown-time-seconds", "stall_check.shutdown_time_seconds", kNumber,
     "STALL_SHUTDOWN_TIME_SECONDS", "When that ends the job; 0 is never"},
    {"mpi-threads-disable", "library_options.mpi_threads_disable", kSwitch, "MPI_THREADS_DISABLE",
     "Do not ask MPI for MPI_THREAD_MULTIPLE"},
    {"thread-affinity", "library_options.thread_affinity", kText, "THREAD_AFFINITY",
     "CPUs for the progress threads, one for each local rank"},
    {"log-level", "logging.level", kText, "LOG_LEVEL",
     "TRACE, DEBUG, INFO, WARNING, ERROR or FATAL"},
    {"log-with-timestamp", "logging.with_timestamp", kNegatedSwitch, "LOG_HIDE_TIME",
     "Put the time in Roundel's log lines; or --log-without-timestamp"},
    {"log-hide-timestamp", "logging.hide_timestamp", kSwitch, "LOG_HIDE_TIME"},
    {"controller", "controller", kController},
    {"cycle-time-ms", "params.cycle_time_ms", kNumber},
    {"cache-capacity", "params.cache_capacity", kCount},
    {"hierarchical-allreduce", "params.hierarchical_allreduce", kSwitch},
    {"hierarchical-allgather", "params.hierarchical_allgather", kSwitch},
    {"torus-allreduce", "params.torus_allreduce", kSwitch},
    {"autotune", "autotune.enabled", kSwitch},
    {"autotune-log-file", "autotune.log_file", kText},
    {"autotune-warmup-samples", "autotune.warmup_samples", kCount},
    {"autotune-steps-per-sample", "autotune.steps_per_sample", kCount},
    {"autotune-bayes-opt-max-samples", "autotune.bayes_opt_max_samples", kCount},
    {"autotune-gaussian-process-noise", "autotune.gaussian_process_noise", kFraction},
    {"num-nccl-streams", "library_options.num_nccl_streams", kCount},
    {"gloo-timeout-seconds", "library_options.gloo_timeout_seconds", kNumber},
    {"disable-cache", "", kSwitch},
});

[[noreturn]] void refuse(const KnobValue& value, std::string_view expected) {
  throw UsageError(
      fmt::format("{}{} must be {}, not {}", value.place, value.name, expected, shown(value.text)));
}

double parse_number(const KnobValue& value, int most) {
  const std::string& text = value.text;
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || std::isnan(number) ||
      number < 0 || number > most) {
    refuse(value, fmt::format("a number from 0 to {}", most));
  }
  return number;
}

bool parse_switch(const KnobValue& value) {
  const std::string word = lower_case(value.text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  refuse(value, "true or false");
}

/// As the knob's variable holds it.
std::string checked_value(const Knob& knob, const KnobValue& value) {
  constexpr int kMebibyte = 1 << 20;
  switch (knob.kind) {
    case kSwitch:
    case kNegatedSwitch:
      return parse_switch(value) == (knob.kind == kSwitch) ? "1" : "0";
    case kCount:
      if (!whole_number(value.text)) refuse(value, "a whole number of 0 or more");
      break;
    case kNumber:
    case kFraction:
      parse_number(value, knob.kind == kFraction ? 1 : kLargestNumber);
      break;
    case kMegabytes:
      return std::to_string(std::llround(parse_number(value, kMebibyte) * kMebibyte));
    case kController: {
      std::string word = lower_case(value.text);
      if (word != "mpi" && word != "gloo") refuse(value, "mpi or gloo");
      return word;
    }
    case kText:
      break;
  }
  return value.text;
}

}  // namespace

std::span<const Knob> knobs() { return kKnobs; }

std::chrono::milliseconds parse_seconds(const KnobValue& value) {
  return std::chrono::milliseconds(std::llround(parse_number(value, kLargestNumber) * 1000));
}

Environment::Variables knob_variables(const KnobValues& values) {
  Environment::Variables variables;
  Words meaningless;
  for (const Knob& knob : kKnobs) {
    const auto found = values.find(knob.flag);
    if (found == values.end()) continue;
    const KnobValue& value = found->second;
    const std::string text = checked_value(knob, value);
    if (knob.variable.empty()) {
      if (knob.kind == kController && text == "mpi") continue;
      meaningless.push_back(value.name);
      continue;
    }
    const std::string variable = fmt::format("ROUNDEL_{}", knob.variable);
    try {
      parse_config(Environment(Environment::Variables{{variable, text}}));
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("{}{}: {}", value.place, value.name, error.what()));
    }
    // Two knobs share LOG_HIDE_TIME, and a flag for either wins over the file.
    if (variables.contains(variable) && !value.place.empty()) continue;
    variables[variable] = variables[fmt::format("HOROVOD_{}", knob.variable)] = text;
  }
  if (!meaningless.empty()) {
    fmt::print(stderr, "roundel: ignoring {}: Roundel has no such setting\n",
               fmt::join(meaningless, ", "));
  }
  return variables;
}

}  // namespace roundel::cli

#pragma once

// The settings of `horovodrun` that are given by a flag or in its config file.

#include <chrono>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "core/environment.h"

namespace roundel::cli {

struct Knob {
  enum class Kind : std::uint8_t {
    kSwitch,
    kNegatedSwitch,  // Its variable says the opposite.
    kCount,
    kNumber,
    kFraction,
    kMegabytes,  // Its variable is in bytes.
    kText,
    kController,
  };

  /// Without the hyphens. A switch also has the form "no-<flag>".
  std::string_view flag;
  /// Its place in the config file, such as "params.cycle_time_ms", if it has one.
  std::string_view key;
  Kind kind;
  /// What carries it to the ranks, after ROUNDEL_ and HOROVOD_. Empty if it has no meaning here.
  std::string_view variable{};
  std::string_view help{};

  [[nodiscard]] bool is_switch() const {
    return kind == Kind::kSwitch || kind == Kind::kNegatedSwitch;
  }
};

std::span<const Knob> knobs();

struct KnobValue {
  std::string text;
  /// The flag or key as the user wrote it.
  std::string name;
  /// "FILE, line N: " for a key, and otherwise empty.
  std::string place{};
};

/// Throws UsageError unless the text is a number of 0 or more.
std::chrono::milliseconds parse_seconds(const KnobValue& value);

/// By the knob's flag.
using KnobValues = std::map<std::string_view, KnobValue>;

/// Throws UsageError, with the file and line. Keys that it does not know are named on stderr.
KnobValues read_config_file(const std::string& path);

/// Checks the values, and returns the variables that carry them. Those that have no meaning here
/// are named on stderr.
Environment::Variables knob_variables(const KnobValues& values);

}  // namespace roundel::cli

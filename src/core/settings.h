#pragma once

// The values of environment variables. Each parser throws UsageError, naming the variable.

#include <charconv>
#include <chrono>
#include <initializer_list>
#include <string_view>
#include <type_traits>

#include <fmt/core.h>

#include "core/environment.h"
#include "core/text.h"
#include "roundel/errors.h"

namespace roundel {

template <typename Number>
Number parse_number(const Environment::Setting& setting, Number least, Number most) {
  const std::string_view text = trim(setting.value);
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

std::chrono::milliseconds parse_seconds(const Environment::Setting& setting);

/// On for a whole number above 0.
bool parse_switch(const Environment::Setting& setting);

/// The index of the value, in any case, among `choices`, which are in lower case.
std::size_t parse_choice(const Environment::Setting& setting,
                         std::initializer_list<std::string_view> choices);

}  // namespace roundel

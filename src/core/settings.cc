#include "core/settings.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/ranges.h>

#include "core/text.h"

namespace roundel {

std::chrono::milliseconds parse_seconds(const Environment::Setting& setting) {
  constexpr int kMaxSeconds = 100'000'000;
  return std::chrono::milliseconds(
      static_cast<std::int64_t>(std::ceil(1000 * parse_number<double>(setting, 0, kMaxSeconds))));
}

bool parse_switch(const Environment::Setting& setting) {
  return parse_number(setting, 0, std::numeric_limits<int>::max()) > 0;
}

std::size_t parse_choice(const Environment::Setting& setting,
                         std::initializer_list<std::string_view> choices) {
  const auto* found = std::ranges::find(choices, lower_case(trim(setting.value)));
  if (found == choices.end()) {
    throw UsageError(fmt::format("{}='{}' must be one of {}", setting.variable, setting.value,
                                 fmt::join(choices, ", ")));
  }
  return found - choices.begin();
}

}  // namespace roundel

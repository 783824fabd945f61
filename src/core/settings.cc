#include "core/settings.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <limits>

#include <fmt/ranges.h>

namespace roundel {

std::string_view without_spaces_around(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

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
  std::string word(without_spaces_around(setting.value));
  for (char& letter : word) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  const auto* found = std::ranges::find(choices, word);
  if (found == choices.end()) {
    throw UsageError(fmt::format("{}='{}' must be one of {}", setting.variable, setting.value,
                                 fmt::join(choices, ", ")));
  }
  return found - choices.begin();
}

}  // namespace roundel

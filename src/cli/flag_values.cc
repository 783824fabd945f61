#include "cli/flag_values.h"

#include <algorithm>
#include <type_traits>

#include <fmt/ranges.h>

#include "core/text.h"
#include "data/real.h"
#include "data/refuse.h"

namespace roundel::cli {
namespace {

using data::excerpt;
using data::refuse;

/// One row of CSV, its items trimmed.
std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> items;
  if (text.empty()) return items;
  items.emplace_back();
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (quoted && text.substr(i).starts_with("\"\"")) {
      items.back() += text[i++];
    } else if (text[i] == '"' && (quoted || trim(items.back()).empty())) {
      quoted = !quoted;
    } else if (text[i] == ',' && !quoted) {
      items.emplace_back();
    } else {
      items.back() += text[i];
    }
  }
  if (quoted) refuse("has a quote that is never closed: {}", excerpt(text));
  for (std::string& item : items) item = std::string(trim(item));
  return items;
}

struct ValueReader {
  const FlagLimits& limits;

  void check_range(double value, std::string_view text) const {
    if (value < limits.lowest) refuse("must be at least {}, but is {}", limits.lowest, trim(text));
    if (value > limits.highest) refuse("must be at most {}, but is {}", limits.highest, trim(text));
  }

  static void read(std::string_view text, bool& target) {
    const std::string word = lower_case(text);
    target = word == "true" || word == "t" || word == "1";
    if (!target && word != "false" && word != "f" && word != "0") {
      refuse("must be true or false, but is {}", excerpt(text));
    }
  }

  void read(std::string_view text, std::int64_t& target) const {
    std::string digits(trim(text));
    int base = 10;
    if (digits.starts_with("0x")) base = 16;
    if (digits.starts_with("0o")) base = 8;
    const std::size_t prefix = base == 10 ? static_cast<std::size_t>(digits.starts_with('+')) : 2;
    // Python allows an underscore between digits.
    const bool malformed = digits.find('-', 1) != std::string::npos || digits.starts_with('_') ||
                           digits.ends_with('_') || digits.find("__") != std::string::npos;
    std::erase(digits, '_');
    const std::optional<std::int64_t> value = parse_integer(digits.substr(prefix), base);
    if (!value || malformed) refuse("must be a 64-bit integer, but is {}", excerpt(text));
    check_range(static_cast<double>(*value), text);
    target = *value;
  }

  void read(std::string_view text, double& target) const {
    const std::optional<double> value = data::parse_real(trim(text));
    if (!value) refuse("must be a finite number, but is {}", excerpt(text));
    check_range(*value, text);
    target = *value;
  }

  void read(std::string_view text, std::string& target) const {
    if (!limits.choices.empty() && std::ranges::count(limits.choices, text) == 0) {
      refuse("must be one of {}, but is {}", fmt::join(limits.choices, ", "), excerpt(text));
    }
    target = text;
  }

  template <typename T>
  void read(std::string_view text, std::optional<T>& target) const {
    read(text, target.emplace());
  }

  template <typename T>
  void read(std::string_view text, std::vector<T>& target) const {
    target.clear();
    for (const std::string& item : split_list(text)) read(item, target.emplace_back());
  }
};

template <typename T>
FlagValue held(const T& value) {
  return value;
}

template <typename T>
FlagValue held(const std::optional<T>& value) {
  return value ? FlagValue(*value) : FlagValue();
}

template <typename T>
FlagValue held(const std::vector<T>& values) {
  std::vector<std::string> items;
  items.reserve(values.size());
  for (const T& value : values) items.push_back(fmt::format("{}", value));
  return items;
}

}  // namespace

void read_value(std::string_view text, const FlagLimits& limits, FlagTarget target) {
  std::visit([&](auto* variable) { ValueReader{limits}.read(text, *variable); }, target);
}

FlagValue value_of(FlagTarget target) {
  return std::visit([](const auto* variable) { return held(*variable); }, target);
}

std::string text_of(const FlagValue& value) {
  const auto show = []<typename T>(const T& each) -> std::string {
    if constexpr (std::is_same_v<T, std::monostate>) {
      return "";
    } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
      return fmt::format("{}", fmt::join(each, ","));
    } else {
      return fmt::format("{}", each);
    }
  };
  return std::visit(show, value);
}

}  // namespace roundel::cli

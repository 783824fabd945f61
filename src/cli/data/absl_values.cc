// One flag: how its value is read, checked and shown.

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#include "cli/data/absl_flags.h"
#include "core/text.h"
#include "data/real.h"
#include "data/refuse.h"

namespace roundel::cli {
namespace {

using data::excerpt;
using data::refuse;

std::string join(const std::vector<std::string>& items, std::string_view separator) {
  std::string text;
  for (const std::string& item : items) {
    if (&item != items.data()) text += separator;
    text += item;
  }
  return text;
}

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

/// Reads values into targets. Its errors continue a sentence that begins with the flag's name.
struct ValueParser {
  double lowest;
  double highest;
  const std::vector<std::string>& choices;

  void check_range(double value, std::string_view text) const {
    if (value < lowest) refuse("must be at least {}, but is {}", lowest, trim(text));
    if (value > highest) refuse("must be at most {}, but is {}", highest, trim(text));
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
    if (!choices.empty() && std::ranges::count(choices, text) == 0) {
      refuse("must be one of {}, but is {}", join(choices, ", "), excerpt(text));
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
FlagValue value_of(const T& value) {
  return value;
}

template <typename T>
FlagValue value_of(const std::optional<T>& value) {
  return value ? FlagValue(*value) : FlagValue();
}

template <typename T>
FlagValue value_of(const std::vector<T>& values) {
  std::vector<std::string> items;
  items.reserve(values.size());
  for (const T& value : values) items.push_back(fmt::format("{}", value));
  return items;
}

template <typename T>
std::string show(const T& value) {
  if constexpr (std::is_same_v<T, std::monostate>) {
    return "";
  } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
    const bool repeats =
        value.size() > 4 && std::cmp_equal(std::ranges::count(value, value[0]), value.size());
    return repeats ? fmt::format("{} times {}", value.size(), value[0]) : join(value, ",");
  } else {
    return fmt::format("{}", value);
  }
}

/// Indents text, and breaks it between words.
std::string wrap(std::string_view text) {
  constexpr std::size_t kWidth = 92;
  std::string result;
  while (!text.empty()) {
    std::size_t end = text.size() <= kWidth ? text.size() : text.rfind(' ', kWidth);
    if (end == std::string_view::npos) end = std::min(text.find(' '), text.size());
    result += fmt::format("      {}\n", text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return result;
}

}  // namespace

Flag::Flag(std::string name, FlagTarget target, std::string help)
    : name_(std::move(name)), target_(target), help_(std::move(help)), default_(value()) {}

Flag& Flag::within(double lowest, double highest) {
  lowest_ = lowest;
  highest_ = highest;
  return *this;
}

Flag& Flag::one_of(std::vector<std::string> choices) {
  choices_ = std::move(choices);
  return *this;
}

Flag& Flag::required() {
  required_ = true;
  return *this;
}

FlagValue Flag::value() const {
  return std::visit([](const auto* target) { return value_of(*target); }, target_);
}

void Flag::assign(std::string_view text) {
  const ValueParser parser{.lowest = lowest_, .highest = highest_, .choices = choices_};
  try {
    if (required_ && text.empty()) refuse("must not be empty");
    std::visit([&](auto* target) { parser.read(text, *target); }, target_);
  } catch (const UsageError& error) {
    refuse("--{} {}", name_, error.what());
  }
  given_ = true;
}

std::string Flag::describe() const {
  std::string line = is_boolean() ? "  --[no]" + name_ : "  --" + name_;
  if (!choices_.empty()) line += " " + join(choices_, "|");
  const std::string shown = std::visit([](const auto& value) { return show(value); }, default_);
  if (required_) {
    line += "  (required)";
  } else if (!shown.empty()) {
    line += fmt::format("  (default: {})", shown);
  }
  return line + "\n" + wrap(help_);
}

}  // namespace roundel::cli

#pragma once

// The values of flags, as absl reads them. CLI11's conversions would misread some: it takes "010"
// for eight, accepts "nan", and drops a list's empty items.

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace roundel::cli {

/// A variable that receives a flag's value. What it holds beforehand is the default.
using FlagTarget =
    std::variant<bool*, std::int64_t*, std::optional<std::int64_t>*, double*,
                 std::optional<double>*, std::string*, std::optional<std::string>*,
                 std::vector<std::string>*, std::vector<std::int64_t>*, std::vector<double>*>;

/// `std::monostate` is an optional flag that is unset. Lists hold their items as text.
using FlagValue =
    std::variant<std::monostate, bool, std::int64_t, double, std::string, std::vector<std::string>>;

struct FlagLimits {
  double lowest = -std::numeric_limits<double>::infinity();
  double highest = std::numeric_limits<double>::infinity();
  std::vector<std::string> choices;
};

/// Throws UsageError, which continues a sentence that begins with the flag's name.
void read_value(std::string_view text, const FlagLimits& limits, FlagTarget target);
FlagValue value_of(FlagTarget target);
/// As it would be typed.
std::string text_of(const FlagValue& value);

}  // namespace roundel::cli

#pragma once

// Text as editors and spreadsheets save it.

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace roundel {

bool is_utf8(std::string_view text);

/// Without white space at either end, no-break spaces included.
std::string_view trim(std::string_view text);
/// Of ASCII letters only.
std::string lower_case(std::string_view text);

constexpr bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

/// The whole of `text`, or nothing.
inline std::optional<std::int64_t> parse_integer(std::string_view text, int base = 10) {
  std::int64_t value = 0;
  const char* const begin = text.data();
  const char* const end = begin + text.size();
  const auto [stop, error] = std::from_chars(begin, end, value, base);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value;
}

}  // namespace roundel

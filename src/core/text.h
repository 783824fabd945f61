#pragma once

// Text as editors and spreadsheets save it.

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace roundel {

enum class Encoding : std::uint8_t { kBytes, kUtf16Little, kUtf16Big };

/// Tells the encoding from the start of a file, and removes the byte-order mark if it has one.
Encoding take_byte_order_mark(std::string_view& start);

/// Appends the UTF-8 of as many whole characters as `bytes` holds. Returns how many bytes that was.
std::size_t append_utf16(std::string_view bytes, Encoding encoding, std::string& utf8);

bool is_utf8(std::string_view text);
/// Text that is not valid UTF-8 is taken for Windows-1252.
std::string to_utf8(std::string_view text);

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

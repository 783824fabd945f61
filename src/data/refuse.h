#pragma once

#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "core/log.h"
#include "roundel/errors.h"

namespace roundel::data {

/// Turns down bad input.
template <typename... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw UsageError(fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// A value from a user's file, quoted, and shortened if it would flood a message.
inline std::string excerpt(std::string_view text) {
  std::size_t length = 60;
  if (text.size() <= length) return quote(text);
  while (length > 0 && (text[length] & 0xc0) == 0x80) --length;  // Keeps UTF-8 whole.
  return quote(text.substr(0, length)) + "...";
}

}  // namespace roundel::data

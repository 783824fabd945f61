#include "core/log.h"

#include <cstdio>

#include <fmt/core.h>

namespace roundel {

void Log::write(LogLevel level, std::string_view message) const {
  if (level < threshold_) return;
  const std::string line = fmt::format("roundel: rank {}: {}\n", rank_, message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

std::string quote(std::string_view text) {
  std::string result = "'";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || code == 0x7f) {
      result += fmt::format("\\x{:02x}", code);
    } else {
      result += letter;
    }
  }
  return result + "'";
}

}  // namespace roundel

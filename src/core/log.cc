#include "core/log.h"

#include <array>
#include <cstdio>
#include <ctime>

#include <fmt/core.h>

namespace roundel {

void Log::write(LogLevel level, std::string_view message) const {
  if (level < threshold_) return;
  std::array<char, 32> time{};
  if (with_time_) {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    std::strftime(time.data(), time.size(), "[%F %T] ", localtime_r(&now, &local));
  }
  const std::string line = fmt::format("{}roundel: rank {}: {}\n", time.data(), rank_, message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

std::string printable(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || code == 0x7f) {
      result += fmt::format("\\x{:02x}", code);
    } else {
      result += letter;
    }
  }
  return result;
}

std::string quote(std::string_view text) { return fmt::format("'{}'", printable(text)); }

}  // namespace roundel

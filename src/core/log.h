#pragma once

#include <string>
#include <string_view>

#include "roundel/config.h"

namespace roundel {

class Log {
 public:
  explicit Log(const Config& config)
      : threshold_(config.log_level), with_time_(config.log_time), rank_(config.placement.rank) {}

  /// Writes one line to standard error, unless `level` is below the configured one.
  void write(LogLevel level, std::string_view message) const;

 private:
  LogLevel threshold_;
  bool with_time_;
  int rank_;
};

/// A user's text with control characters escaped, so that it cannot forge a line.
std::string printable(std::string_view text);
/// Likewise, in single quotes.
std::string quote(std::string_view text);

}  // namespace roundel

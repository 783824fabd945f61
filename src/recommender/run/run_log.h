#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/file_descriptor.h"
#include "recommender/run/console.h"

namespace roundel::recommender {

struct LogEntry {
  std::string key;
  /// The first stands for null, as does a number that is not finite.
  std::variant<std::monostate, bool, std::int64_t, double, std::string, std::vector<std::string>>
      value;
  /// How a `double` is shown on the console, as a format string.
  std::string_view format = "{}";
};

/// As a command line would give them.
std::string as_flags(const std::vector<LogEntry>& entries);

/// The log in dllogger's format: lines of "DLLL " and a JSON object. Results are echoed to the
/// console.
class RunLog {
 public:
  /// Only rank 0 writes. Truncates the file.
  RunLog(int rank, const std::string& path, Console& console);

  void write_parameters(const std::vector<LogEntry>& entries) { write(true, entries); }
  void write_results(const std::vector<LogEntry>& entries) { write(false, entries); }

 private:
  void write(bool parameters, const std::vector<LogEntry>& entries);

  std::string path_;
  FileDescriptor file_;
  Console& console_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace roundel::recommender

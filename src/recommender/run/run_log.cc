#include "recommender/run/run_log.h"

#include <fcntl.h>

#include <array>
#include <cerrno>
#include <ctime>
#include <system_error>

#include <fmt/core.h>

#include "core/log.h"
#include "os/background_writer.h"
#include "recommender/checkpoint/json.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

std::string show(const LogEntry& entry) {
  const auto& value = entry.value;
  if (const auto* whole = std::get_if<std::int64_t>(&value)) return std::to_string(*whole);
  if (const auto* real = std::get_if<double>(&value)) {
    return fmt::format(fmt::runtime(entry.format), *real);
  }
  if (const auto* text = std::get_if<std::string>(&value)) return *text;
  std::string items;
  for (const std::string& item : std::get<std::vector<std::string>>(value)) {
    items += (items.empty() ? "" : ",") + item;
  }
  return items;
}

}  // namespace

std::string as_flags(const std::vector<LogEntry>& entries) {
  std::string line;
  for (const LogEntry& entry : entries) {
    line += fmt::format("{}--{} {}", line.empty() ? "" : " ", entry.key, show(entry));
  }
  return line;
}

RunLog::RunLog(int rank, const std::string& path, Console& console)
    : path_(path), console_(console) {
  if (rank != 0) return;
  file_ = FileDescriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file_.is_open()) {
    const std::string cause = std::generic_category().message(errno);
    throw UsageError(fmt::format("cannot write --log_path {}: {}", quote(path), cause));
  }
}

void RunLog::write(bool parameters, const std::vector<LogEntry>& entries) {
  if (!file_.is_open()) return;
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  std::tm local{};
  localtime_r(&now.tv_sec, &local);
  std::array<char, 32> date{};
  std::strftime(date.data(), date.size(), "%F %T", &local);
  const std::string fraction = fmt::format(".{:06}", now.tv_nsec / 1000);
  const std::string datetime = date.data() + fraction;

  const std::string record = fmt::format(
      R"(DLLL {{"timestamp": "{}{}", "datetime": "{}", "elapsedtime": "{:.6f}", "type": "LOG", )"
      R"("step": {}, "data": {}}})",
      now.tv_sec, fraction, datetime, seconds_since(start_), parameters ? R"("PARAMETER")" : "[]",
      json_object(entries));
  if (!parameters) {
    std::string echo = fmt::format("DLL {} - ()", datetime);
    for (const LogEntry& entry : entries) echo += fmt::format(" {} : {} ", entry.key, show(entry));
    console_.print(echo);
  }
  if (const std::error_code error = write_all(file_.get(), record + "\n")) {
    throw Error(fmt::format("cannot write {}: {}", quote(path_), error.message()));
  }
}

}  // namespace roundel::recommender

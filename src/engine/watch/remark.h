#pragma once

#include <poll.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "core/log.h"
#include "core/process.h"

namespace roundel::watch {

/// Logs from the watchdog's thread. That must go on beating while nobody reads the job's output.
inline void remark(const Log& log, LogLevel level, std::string message) {
  pollfd output{STDERR_FILENO, POLLOUT, 0};
  if (poll(&output, 1, 0) == 1) return log.write(level, message);
  start_background_thread("roundel-log", [log, level, message = std::move(message)] {
    log.write(level, message);
  }).detach();
}

}  // namespace roundel::watch

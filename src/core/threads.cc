#include "core/threads.h"

#include <pthread.h>

#include <system_error>
#include <utility>

#include <fmt/core.h>

namespace roundel {

std::thread start_thread(const char* name, std::function<void()> body) {
  try {
    std::thread thread(std::move(body));
    pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    throw ThreadStartError(
        fmt::format("cannot start a thread ({}): {}; the limit on threads (ulimit -u, or the "
                    "container's pids.max) or on memory (ulimit -v) is reached",
                    name, error.code().message()));
  }
}

}  // namespace roundel

#include "transport/ucx/private_sockets.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <vector>

#include "core/file_descriptor.h"
#include "core/text.h"

namespace roundel::ucx {
namespace {

std::vector<int> open_descriptors() {
  std::vector<int> descriptors;
  std::error_code error;
  for (std::filesystem::directory_iterator each("/proc/self/fd", error), end; !error && each != end;
       each.increment(error)) {
    if (const auto number = parse_integer(each->path().filename().native())) {
      descriptors.push_back(static_cast<int>(*number));
    }
  }
  return descriptors;
}

/// `ask` is getsockname or getpeername. Empty unless the descriptor is a socket of IP.
std::string end_of(int descriptor, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage address{};
  socklen_t bytes = sizeof address;
  if (ask(descriptor, reinterpret_cast<sockaddr*>(&address), &bytes) != 0) return {};
  if (address.ss_family != AF_INET && address.ss_family != AF_INET6) return {};
  return {reinterpret_cast<const char*>(&address), bytes};
}

/// Global because fork handlers take no argument, and never destroyed because they are never
/// removed.
class Registry {
 public:
  static Registry& get() {
    static auto* const kRegistry = new Registry;
    return *kRegistry;
  }

  std::mutex mutex;
  std::vector<const SocketAddresses*> listeners;

 private:
  Registry() {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] { get().enter_child(); });
  }

  [[nodiscard]] bool is_listener(const std::string& end) const {
    return std::ranges::any_of(listeners, [&](const auto* each) { return each->contains(end); });
  }

  void enter_child() {
    if (!listeners.empty()) {
      // Replaced, not closed: UCX still holds the numbers, which must not be given out again.
      const FileDescriptor placeholder(open("/", O_PATH | O_CLOEXEC));
      for (const int each : open_descriptors()) {
        if (is_listener(end_of(each, getsockname)) || is_listener(end_of(each, getpeername))) {
          dup3(placeholder.get(), each, O_CLOEXEC);
        }
      }
      listeners.clear();
    }
    mutex.unlock();
  }
};

}  // namespace

SocketAddresses own_listeners() {
  SocketAddresses listeners;
  for (const int each : open_descriptors()) {
    int listens = 0;
    socklen_t bytes = sizeof listens;
    if (getsockopt(each, SOL_SOCKET, SO_ACCEPTCONN, &listens, &bytes) != 0 || listens == 0)
      continue;
    if (std::string end = end_of(each, getsockname); !end.empty()) listeners.insert(std::move(end));
  }
  return listeners;
}

PrivateSockets::PrivateSockets(SocketAddresses listeners) : listeners_(std::move(listeners)) {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  registry.listeners.push_back(&listeners_);
}

PrivateSockets::~PrivateSockets() {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  std::erase(registry.listeners, &listeners_);
}

}  // namespace roundel::ucx

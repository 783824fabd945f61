#include "core/process.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <vector>

#include "core/threads.h"

namespace roundel {
namespace {

/// Global because fork handlers take no argument, and never destroyed because they are never
/// removed.
class ForkState {
 public:
  static ForkState& get() {
    static auto* const kState = new ForkState;
    return *kState;
  }

  std::atomic<unsigned> depth = 0;
  std::mutex mutex;
  std::vector<int> private_descriptors;

 private:
  ForkState() {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] { get().enter_child(); });
  }

  void enter_child() {
    ++depth;
    // Replaced, not closed: their owners still hold the numbers, which must not be given out again.
    const FileDescriptor placeholder(open("/", O_PATH | O_CLOEXEC));
    for (const int descriptor : private_descriptors) dup3(placeholder.get(), descriptor, O_CLOEXEC);
    mutex.unlock();
  }
};

}  // namespace

ForkDetector::ForkDetector() : depth_(ForkState::get().depth) {}

bool ForkDetector::in_forked_child() const {
  return ForkState::get().depth.load(std::memory_order_relaxed) != depth_;
}

PrivateDescriptor::PrivateDescriptor(int descriptor) : descriptor_(descriptor) {
  if (!is_open()) return;
  ForkState& state = ForkState::get();
  const std::scoped_lock lock(state.mutex);
  state.private_descriptors.push_back(descriptor);
}

PrivateDescriptor& PrivateDescriptor::operator=(PrivateDescriptor&& other) noexcept {
  close();
  descriptor_ = std::move(other.descriptor_);
  return *this;
}

void PrivateDescriptor::close() noexcept {
  if (!is_open()) return;
  ForkState& state = ForkState::get();
  const std::scoped_lock lock(state.mutex);
  std::erase(state.private_descriptors, get());
  descriptor_.close();
}

std::thread start_background_thread(const char* name, std::function<void()> body) {
  // A thread inherits its creator's mask. Faults stay deliverable, for crash handlers.
  struct BlockedSignals {
    BlockedSignals() {
      sigset_t blocked;
      sigfillset(&blocked);
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
      pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
    sigset_t previous{};
  };
  const BlockedSignals inherited;
  return start_thread(name, std::move(body));
}

}  // namespace roundel

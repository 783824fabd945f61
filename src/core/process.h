#pragma once

// What a library that lives inside somebody else's process owes to that process's forks and
// signals.

#include <functional>
#include <thread>

#include "core/file_descriptor.h"

namespace roundel {

/// Tells the process that made it from a forked copy, which has none of its threads.
class ForkDetector {
 public:
  ForkDetector();
  [[nodiscard]] bool in_forked_child() const;

 private:
  unsigned depth_;
};

/// A descriptor that a forked child does not keep open. Peers learn of a rank's death from its
/// sockets closing, which a surviving data-loader worker would otherwise prevent.
class PrivateDescriptor {
 public:
  PrivateDescriptor() = default;
  explicit PrivateDescriptor(int descriptor);
  PrivateDescriptor(const PrivateDescriptor&) = delete;
  PrivateDescriptor& operator=(const PrivateDescriptor&) = delete;
  PrivateDescriptor(PrivateDescriptor&&) noexcept = default;
  PrivateDescriptor& operator=(PrivateDescriptor&& other) noexcept;
  ~PrivateDescriptor() { close(); }

  [[nodiscard]] int get() const { return descriptor_.get(); }
  [[nodiscard]] bool is_open() const { return descriptor_.is_open(); }
  void close() noexcept;

 private:
  FileDescriptor descriptor_;
};

/// Starts a named thread that never takes the program's signals.
std::thread start_background_thread(const char* name, std::function<void()> body);

}  // namespace roundel

#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <system_error>

namespace roundel {

/// Blocks until all of `bytes` are written, or returns why they cannot be.
std::error_code write_all(int descriptor, std::string_view bytes);

/// Writes to a descriptor from a thread of its own, so that a reader who stalls cannot stall the
/// caller. (O_NONBLOCK would do that too, but also to every process that shares the descriptor.)
class BackgroundWriter {
 public:
  explicit BackgroundWriter(int descriptor);
  BackgroundWriter(const BackgroundWriter&) = delete;
  BackgroundWriter& operator=(const BackgroundWriter&) = delete;
  /// Does not wait for the backlog.
  ~BackgroundWriter();

  /// Never blocks. After an error, bytes are dropped.
  void write(std::string_view bytes);
  /// Bytes accepted and not yet written.
  [[nodiscard]] std::size_t backlog() const;
  [[nodiscard]] std::error_code error() const;

  /// Readable from when a batch has been written or dropped until `acknowledge()`.
  [[nodiscard]] int progress_descriptor() const;
  void acknowledge();

 private:
  struct State;
  std::shared_ptr<State> state_;  // Shared with the thread, which may be stuck in write() for good.
};

}  // namespace roundel

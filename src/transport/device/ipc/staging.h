#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cuda/gpu.h"
#include "transport/device/ipc/signals.h"

namespace roundel::ipc {

/// The memory that the members of a communicator map from each other. Any call may throw Error.
class Staging {
 public:
  /// Allocates this member's.
  Staging(int device, std::size_t members, std::size_t self, std::size_t inbox_bytes);

  /// What the peers need in order to `open` it.
  [[nodiscard]] std::string describe() const;
  /// The descriptions are by member.
  void open(std::span<const std::string> descriptions);

  [[nodiscard]] const SharedSignals& signals(std::size_t member) const {
    return *members_[member].signals;
  }
  /// The inbox of `owner` that `sender` writes before their meeting of that number.
  [[nodiscard]] char* inbox(std::size_t owner, std::size_t sender, std::uint32_t meeting) const;

  /// Frees the memory once `last_use` is reached and no peer has it open, since the driver allows
  /// no less. That may be at the next such call, or when another is made.
  static void discard(std::unique_ptr<Staging> staging, cuda::Event last_use);

 private:
  /// The signals are attached first and detached last, so their users include the memory's.
  struct Member {
    std::unique_ptr<SharedSignals> signals;
    std::shared_ptr<void> memory;
  };
  struct Discarded;

  static void free_discarded(std::optional<Discarded> added);

  int device_;
  std::size_t self_;
  std::size_t inbox_bytes_;
  std::vector<Member> members_;
};

}  // namespace roundel::ipc

#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace roundel {

/// Packets between this rank and one other, in order, whatever the collectives are doing. Each
/// side opens its end when it needs it. No call waits.
class Pipe {
 public:
  /// How many packets can be on their way in each direction.
  static constexpr std::size_t kSlots = 8;

  /// Open MPI sends up to 64 KiB over TCP without asking first.
  static constexpr std::size_t slot_bytes(std::size_t staging_bytes) {
    return std::clamp<std::size_t>(staging_bytes / (2 * kSlots) / 128 * 128, 256, 60 << 10);
  }

  virtual ~Pipe() = default;

  /// Room for the next packet, or none while too many are unread.
  virtual std::span<std::byte> room() = 0;
  /// Sends the start of that room: at least one byte.
  virtual void send(std::size_t bytes) = 0;

  /// The oldest unread packet, or nothing. Throws DepartureError once the peer has gone and all
  /// that it sent has been read.
  virtual std::span<const std::byte> front() = 0;
  virtual void pop() = 0;
};

}  // namespace roundel

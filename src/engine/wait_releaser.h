#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <optional>

#include "transport/device/communicator.h"
#include "transport/transport.h"

namespace roundel {

/// Lets the watchdog end a stream's wait for a lost peer, when the engine cannot.
///
/// A thread of the program's may be blocked in the driver behind that stream, with a lock that the
/// engine's own calls need. So nothing here calls the driver, and any thread may use it.
class WaitReleaser {
 public:
  using Clock = std::chrono::steady_clock;

  /// Both must last until `forget`.
  void watch(device::Communicator& communicator, const Channel& channel);
  void forget(device::Communicator& communicator);

  /// Releases the communicators that have lost a member longer ago than the engine takes to act.
  void look(Clock::time_point now);
  void release_all();

 private:
  struct Watched {
    const Channel* channel;
    std::optional<Clock::time_point> lost_at{};
  };

  std::mutex mutex_;
  std::map<device::Communicator*, Watched> watched_;
};

/// What the engine gives queued work to end, once its process set is closed. A peer that has shut
/// down has first seen its own part end, so ours is about to.
inline constexpr std::chrono::seconds kWindDownTime{3};

}  // namespace roundel

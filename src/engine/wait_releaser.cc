#include "engine/wait_releaser.h"

namespace roundel {

void WaitReleaser::watch(device::Communicator& communicator, const Channel& channel) {
  const std::scoped_lock lock(mutex_);
  watched_.insert({&communicator, {&channel}});
}

void WaitReleaser::forget(device::Communicator& communicator) {
  const std::scoped_lock lock(mutex_);
  watched_.erase(&communicator);
}

void WaitReleaser::look(Clock::time_point now) {
  const std::scoped_lock lock(mutex_);
  for (auto& [communicator, watched] : watched_) {
    try {
      watched.channel->require_no_failure();
    } catch (const DepartureError&) {
      if (!watched.lost_at) watched.lost_at = now;
      if (now - *watched.lost_at > kWindDownTime + std::chrono::seconds(1)) {
        communicator->release_waits();
      }
    }
  }
}

void WaitReleaser::release_all() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [communicator, watched] : watched_) communicator->release_waits();
}

}  // namespace roundel

#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "core/arithmetic.h"
#include "core/task.h"
#include "transport/cluster/link.h"

namespace roundel::cluster {

/// The size of a message, where a chunk has `blocks` of them.
inline std::size_t block_bytes_for(std::size_t blocks, std::size_t staging_bytes) {
  // A block should stay in the second-level cache between being packed and being sent.
  constexpr std::size_t kMaxBlockBytes = std::size_t{256} << 10;
  // Beyond this many, parcels grow, so that messages shrink no further.
  constexpr std::size_t kMaxBlocksInStaging = 32;
  return std::min(kMaxBlockBytes,
                  round_up(staging_bytes / std::min(blocks, kMaxBlocksInStaging), kCacheLine));
}

/// The chunks of one collective that are crossing the network. Each has a *slot*, with a parcel and
/// a task, and the tasks go on whatever else the collective waits for.
class Flights {
 public:
  /// Gives every slot a parcel of at least `bytes`. None may be in flight.
  void reserve(std::size_t bytes) {
    for (std::shared_ptr<Parcel>& parcel : parcels_) {
      if (!parcel || parcel->bytes().size() < bytes) parcel = std::make_shared<Parcel>(bytes);
    }
  }
  [[nodiscard]] const std::shared_ptr<Parcel>& parcel(std::size_t slot) const {
    return parcels_[slot];
  }

  void launch(std::size_t slot, Task flight) {
    if (!flight.poll()) tasks_[slot] = std::move(flight);
  }

  // For `co_await`.
  auto landed(std::size_t slot) {
    return Until([this, slot] {
      advance();
      return !tasks_[slot];
    });
  }
  auto meanwhile(Task& task) {
    return Until([this, &task] {
      advance();
      return task.poll();
    });
  }

  void append_partners(const Link& link, std::vector<std::size_t>& members) const {
    for (const std::shared_ptr<Parcel>& parcel : parcels_) {
      if (parcel) link.append_partners(*parcel, members);
    }
  }

 private:
  void advance() {
    for (Task& task : tasks_) {
      if (task && task.poll()) task = {};
    }
  }

  std::array<std::shared_ptr<Parcel>, kSlots> parcels_;
  std::array<Task, kSlots> tasks_;
};

}  // namespace roundel::cluster

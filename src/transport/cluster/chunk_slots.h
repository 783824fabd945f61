#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "core/arithmetic.h"
#include "core/task.h"
#include "transport/cluster/link.h"

namespace roundel::cluster {

/// The size of a message, where a chunk has `blocks` of them.
inline std::size_t block_bytes_for(std::size_t blocks, std::size_t staging_bytes) {
  // Over TCP, Open MPI sends up to 64 KiB without asking first. The answer to such a question
  // queues behind the data going the other way, which left a 1 Gbit/s link idle a quarter of the
  // time.
  constexpr std::size_t kMaxBlockBytes = std::size_t{60} << 10;
  // Beyond this many, buffers grow, so that messages shrink no further.
  constexpr std::size_t kMaxBlocksInStaging = 32;
  return std::min(kMaxBlockBytes,
                  round_up(staging_bytes / std::min(blocks, kMaxBlocksInStaging), kCacheLine));
}

/// The chunks of one collective that are crossing the network. Each has a *slot*, with a buffer and
/// a task, and the tasks go on whatever else the collective waits for.
class ChunkSlots {
 public:
  /// The more blocks a chunk has, the fewer chunks it takes to keep a link busy.
  explicit ChunkSlots(std::size_t blocks_in_chunk)
      : buffers_(std::clamp(4 * kMaxSlots / blocks_in_chunk, std::size_t{4}, kMaxSlots)),
        tasks_(buffers_.size()) {}

  [[nodiscard]] std::size_t count() const { return tasks_.size(); }
  [[nodiscard]] std::size_t slot_of(std::size_t chunk) const { return chunk % count(); }

  /// Gives every slot a buffer of at least `bytes`. None may be in use.
  void reserve(std::size_t bytes) {
    for (std::shared_ptr<MessageBuffer>& buffer : buffers_) {
      if (!buffer || buffer->bytes().size() < bytes)
        buffer = std::make_shared<MessageBuffer>(bytes);
    }
  }
  [[nodiscard]] const std::shared_ptr<MessageBuffer>& buffer(std::size_t slot) const {
    return buffers_[slot];
  }

  void start(std::size_t slot, Task task) {
    if (!task.poll()) tasks_[slot] = std::move(task);
  }

  // For `co_await`.
  auto vacant(std::size_t slot) {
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

 private:
  void advance() {
    for (Task& task : tasks_) {
      if (task && task.poll()) task = {};
    }
  }

  std::vector<std::shared_ptr<MessageBuffer>> buffers_;
  std::vector<Task> tasks_;
};

}  // namespace roundel::cluster

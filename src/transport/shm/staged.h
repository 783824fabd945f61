#pragma once

#include <span>
#include <vector>

#include "core/task.h"
#include "transport/payload.h"
#include "transport/shm/arena.h"

namespace roundel::shm {

/// The collectives, streamed through an arena a few cache-sized blocks at a time. See Channel for
/// what each computes, and Arena for steps, trays and boards.
class StagedCollectives {
 public:
  /// `cache_bytes` is the part of the last-level cache that this member can count on.
  StagedCollectives(Arena& arena, std::size_t cache_bytes);

  Task allreduce(const Payload& payload);
  Task reducescatter(std::span<const Payload> shares);
  Task reduce_at_owners(std::span<const Payload> shares);
  /// Allgather if `outgoing` is a single payload, which then goes to everybody; otherwise alltoall.
  Task deliver(std::span<const Payload> outgoing, std::span<const Payload> incoming,
               std::size_t longest, Stores stores);

 private:
  Task reduce_and_spread(std::span<const Payload> payloads, std::size_t chunks, std::size_t block);
  void reduce_trays(const Payload& payload, Window window, std::size_t lane, bool share);

  Arena& arena_;
  std::size_t cache_bytes_;
  std::vector<std::byte> scratch_;
  std::vector<std::byte*> blocks_;
};

}  // namespace roundel::shm

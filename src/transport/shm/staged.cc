#include "transport/shm/staged.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace roundel::shm {

StagedCollectives::StagedCollectives(Arena& arena, std::size_t cache_bytes)
    : arena_(arena),
      cache_bytes_(cache_bytes),
      scratch_(arena.lane_bytes()),
      blocks_(arena.size(), scratch_.data()) {}

void StagedCollectives::reduce_trays(const Payload& payload, Window window, std::size_t lane,
                                     bool share) {
  for (const std::size_t peer : arena_.peers()) blocks_[peer] = arena_.tray(peer, lane);
  payload.reduce(window, blocks_, arena_.self(), share);
}

// The payload is cut into chunks, and each chunk into one block for each member, its owner. Chunk c
// uses lane c % 2 for three steps:
//   step c:      every member packs each peer's block into the tray for that peer;
//   step c + 1:  the owner reduces the trays, and leaves the result in them;
//   step c + 2:  every member unpacks the results, while packing chunk c + 2 over them.
// A chunk is still in cache when its result arrives, so a tensor crosses the memory bus once in
// each direction, however many members there are.
//
// `payloads` has one for each owner, or else one that they share.
Task StagedCollectives::reduce_and_spread(std::span<const Payload> payloads, std::size_t chunks,
                                          std::size_t block) {
  if (chunks == 0) co_return;
  const bool shared = payloads.size() == 1;
  const auto payload = [=](std::size_t owner) -> const Payload& {
    return payloads[shared ? 0 : owner];
  };
  const auto window = [=, members = arena_.size()](std::size_t chunk, std::size_t owner) {
    return Window{(shared ? chunk * members + owner : chunk) * block, block};
  };
  // Of the inputs, and as many again of the outputs.
  std::size_t bytes = 0;
  for (const Payload& each : payloads) bytes += each.bytes();
  const Stores stores = 2 * bytes > cache_bytes_ ? Stores::kAroundCache : Stores::kCached;

  for (std::size_t step = 0;; ++step) {
    for (const std::size_t peer : arena_.peers()) {
      std::byte* const tray = arena_.tray(peer, step % 2);
      // A window past the last chunk is empty.
      if (step >= 2) {
        payload(peer).relay(window(step - 2, peer), window(step, peer), tray, stores);
      } else {
        payload(peer).pack(window(step, peer), tray);
      }
    }
    if (step > chunks) break;
    if (step >= 1) {
      const std::size_t self = arena_.self();
      reduce_trays(payload(self), window(step - 1, self), (step - 1) % 2, /*share=*/true);
    }
    arena_.finish_step();
    co_await arena_.next_step();
  }
}

Task StagedCollectives::allreduce(const Payload& payload) {
  const std::size_t chunks = divide_up(payload.bytes(), arena_.size() * arena_.lane_bytes());
  const std::size_t blocks = std::max<std::size_t>(1, chunks * arena_.size());
  return reduce_and_spread({&payload, 1}, chunks,
                           round_up(divide_up(payload.bytes(), blocks), kCacheLine));
}

Task StagedCollectives::reduce_at_owners(std::span<const Payload> shares) {
  const std::size_t longest = std::ranges::max_element(shares, {}, &Payload::bytes)->bytes();
  return reduce_and_spread(shares, divide_up(longest, arena_.lane_bytes()), arena_.lane_bytes());
}

Task StagedCollectives::reducescatter(std::span<const Payload> shares) {
  const std::size_t longest = std::ranges::max_element(shares, {}, &Payload::bytes)->bytes();
  for (Window window{0, arena_.lane_bytes()}; window.begin < longest;
       window.begin += window.bytes) {
    for (const std::size_t peer : arena_.peers()) shares[peer].pack(window, arena_.tray(peer));
    arena_.finish_step();
    co_await arena_.next_step();
    reduce_trays(shares[arena_.self()], window, 0, /*share=*/false);
  }
}

Task StagedCollectives::deliver(std::span<const Payload> outgoing,
                                std::span<const Payload> incoming, std::size_t longest,
                                Stores stores) {
  // With one reader a tray is faster than a board; with more, a board saves writing it again.
  const bool use_boards = outgoing.size() == 1 && arena_.size() > 2;
  const Payload& own = incoming[arena_.self()];
  Window window{0, arena_.lane_bytes()};
  for (; window.begin < longest; window.begin += window.bytes) {
    if (use_boards) {
      outgoing[0].pack(window, arena_.own_board());
    } else {
      for (const std::size_t peer : arena_.peers()) {
        outgoing[outgoing.size() == 1 ? 0 : peer].pack(window, arena_.tray(peer));
      }
    }
    arena_.finish_step();
    own.copy_through(window, stores);
    co_await arena_.next_step();
    for (const std::size_t peer : arena_.peers()) {
      incoming[peer].unpack(window, use_boards ? arena_.board_of(peer) : arena_.tray(peer), stores);
    }
  }
  own.copy_through({window.begin, round_up(own.bytes(), kCacheLine)}, stores);
}

}  // namespace roundel::shm

#include "transport/shm/host.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <optional>
#include <vector>

#include <climits>
#include <fmt/core.h>

#include "core/arithmetic.h"
#include "roundel/errors.h"

namespace roundel::shm {

Host::Host(int rank, Meeting meeting)
    : rank_(rank),
      meeting_(std::move(meeting)),
      mapping_(memory().map(0, reserved_bytes())),
      header_(reinterpret_cast<Header*>(mapping_.get())),
      states_(reinterpret_cast<State*>(header_ + 1)) {
  if (size() == 1) return;
  stop_watching_ = FileDescriptor(check_system_call(eventfd(0, EFD_CLOEXEC), "open an eventfd"));
  watcher_ = start_background_thread("roundel-watch", [this] { watch_sockets(); });
}

std::size_t Host::reserved_bytes() const {
  return round_up(sizeof(Header) + meeting_.peers.size() * sizeof(State), SharedFile::page_size());
}

// A sleeper counts itself in and then looks for news; a publisher stores its news and then looks
// for sleepers. With sequential consistency, at least one of them sees the other.
void Host::sleep(std::chrono::nanoseconds timeout, const std::function<bool()>& still_idle) {
  State& state = states_[rank_];
  ++state.sleepers;
  const std::uint32_t rings = state.bell.load();
  if (still_idle()) {
    const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(timeout);
    const timespec limit{seconds.count(), (timeout - seconds).count()};
    syscall(SYS_futex, &state.bell, FUTEX_WAIT, rings, &limit, nullptr, 0);
  }
  --state.sleepers;
}

void Host::ring_sleeper(int rank) const {
  ++states_[rank].bell;
  syscall(SYS_futex, &states_[rank].bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Host::require_present(std::span<const int> ranks) const {
  std::optional<int> first;
  for (const int rank : ranks) {
    if (is_gone(rank) && (!first || states_[rank].fate < states_[*first].fate)) first = rank;
  }
  if (!first) return;
  const bool died = (states_[*first].fate & 1U) != 0;
  const int lost = job_ranks()[*first];
  throw PeerLostError(lost, fmt::format("rank {} {}", lost,
                                        died ? "died, or exited without shutting down"
                                             : "has shut down or reached the end of its program"));
}

void Host::record_departure(int rank, bool died) const {
  std::uint32_t present = 0;
  states_[rank].fate.compare_exchange_strong(present, 2 * ++header_->departures + (died ? 1 : 0));
}

void Host::leave() {
  if (!is_gone(rank_)) record_departure(rank_, /*died=*/false);
  if (watcher_.joinable()) {
    eventfd_write(stop_watching_.get(), 1);
    watcher_.join();
  }
  // Each peer's watcher wakes its own rank.
  for (Peer& peer : meeting_.peers) peer.socket.close();
}

void Host::watch_sockets() const {
  std::vector<pollfd> watched;
  watched.reserve(meeting_.peers.size());
  for (const Peer& peer : meeting_.peers) watched.push_back({peer.socket.get(), POLLIN, 0});
  watched[rank_].fd = stop_watching_.get();
  while (true) {
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    if (watched[rank_].revents != 0) return;
    for (int rank = 0; rank < size(); ++rank) {
      if (watched[rank].revents == 0) continue;
      watched[rank].fd = -1;
      if (!is_gone(rank)) record_departure(rank, /*died=*/true);
    }
    ring(rank_);
  }
}

}  // namespace roundel::shm

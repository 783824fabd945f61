#include "transport/shm/host.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>

#include <climits>
#include <fmt/core.h>

#include "core/arithmetic.h"
#include "core/ranks.h"

namespace roundel::shm {

Host::Host(const Config& config, Meeting meeting)
    : rank_(config.placement.local_rank),
      meeting_(std::move(meeting)),
      mapping_(memory().map(0, reserved_bytes())),
      header_(reinterpret_cast<Header*>(mapping_.get())),
      states_(reinterpret_cast<State*>(header_ + 1)),
      exhausted_(meeting_.peers.size()) {
  for (const int rank : job_ranks()) names_.push_back(name_rank(config, rank));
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
  const State& state = states_[*first];
  Reader record({state.departure.data(), state.departure.size()});
  if ((state.fate & 1U) == 0) throw DepartureError(Departure::read(record));
  throw DepartureError({job_ranks()[*first],
                        fmt::format("{} died, or exited without shutting down", names_[*first])});
}

void Host::record_departure(int rank, bool died) const {
  std::uint32_t present = 0;
  states_[rank].fate.compare_exchange_strong(present, 2 * ++header_->departures + (died ? 1 : 0));
}

void Host::leave(const Departure& departure) {
  if (!is_gone(rank_)) {
    departure.encode().copy(states_[rank_].departure.data(), Departure::kMaxBytes);
    record_departure(rank_, /*died=*/false);
  }
  if (watcher_.joinable()) {
    eventfd_write(stop_watching_.get(), 1);
    watcher_.join();
  }
  // Each peer's watcher wakes its own rank.
  const std::scoped_lock lock(sockets_mutex_);
  for (Peer& peer : meeting_.peers) peer.socket.close();
}

bool Host::post(int job_rank, std::string_view note) {
  // The closing of the socket is the goodbye.
  if (note.empty()) return true;
  const auto rank = std::ranges::lower_bound(job_ranks(), job_rank) - job_ranks().begin();
  const std::scoped_lock lock(sockets_mutex_);
  const PrivateDescriptor& socket = meeting_.peers[rank].socket;
  return socket.is_open() && send_packet(socket, std::as_bytes(std::span(note)), -1);
}

std::vector<Note> Host::collect() {
  const std::scoped_lock lock(sockets_mutex_);
  std::vector<pollfd> sockets;
  sockets.reserve(size());
  for (int rank = 0; rank < size(); ++rank) {
    sockets.push_back({exhausted_[rank] ? -1 : meeting_.peers[rank].socket.get(), POLLIN, 0});
  }
  std::vector<Note> notes;
  if (poll(sockets.data(), sockets.size(), 0) <= 0) return notes;
  std::string buffer(kMaxNoteBytes, '\0');
  for (int rank = 0; rank < size(); ++rank) {
    while (sockets[rank].revents != 0 && !exhausted_[rank]) {
      const ssize_t length = recv(sockets[rank].fd, buffer.data(), buffer.size(), 0);
      // A peer that closed with notes unread causes this error once, ahead of its own last notes.
      if (length < 0 && errno == ECONNRESET) continue;
      if (length < 0) break;
      notes.push_back({job_ranks()[rank], buffer.substr(0, length)});
      exhausted_[rank] = length == 0;
    }
  }
  return notes;
}

void Host::watch_sockets() const {
  std::vector<pollfd> watched;
  watched.reserve(meeting_.peers.size());
  for (const Peer& peer : meeting_.peers) watched.push_back({peer.socket.get(), POLLRDHUP, 0});
  watched[rank_] = {stop_watching_.get(), POLLIN, 0};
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

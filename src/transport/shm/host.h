#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "core/file_descriptor.h"
#include "transport/departure.h"
#include "transport/notes.h"
#include "transport/shm/rendezvous.h"

namespace roundel::shm {

/// The ranks of one host: who is still there, and how to wake them. Its ranks are local ones.
class Host {
 public:
  Host(const Config& config, Meeting meeting);
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() { leave(Departure::ended(job_ranks()[rank_], names_[rank_])); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(meeting_.peers.size()); }
  /// By local rank: the rank within the whole job.
  [[nodiscard]] const std::vector<int>& job_ranks() const { return meeting_.ranks; }
  [[nodiscard]] pid_t pid_of(int rank) const { return meeting_.peers[rank].pid; }
  [[nodiscard]] bool oversubscribed() const { return size() > meeting_.processors; }
  [[nodiscard]] SharedFile& memory() const { return *meeting_.memory; }
  /// How much of the shared file, from its start, this class uses.
  [[nodiscard]] std::size_t reserved_bytes() const;

  /// Claims that many bytes of a region that all ranks draw on. Returns their offset in it.
  [[nodiscard]] std::size_t claim(std::size_t bytes) const {
    return header_->claimed.fetch_add(bytes);
  }

  /// See Transport::sleep.
  void sleep(std::chrono::nanoseconds timeout, const std::function<bool()>& still_idle);
  /// Wakes a rank if it sleeps. The news must have been stored with sequential consistency.
  void ring(int rank) const {
    if (states_[rank].sleepers.load() != 0) ring_sleeper(rank);
  }

  /// Whatever a rank published before it went is visible once these say that it has gone.
  [[nodiscard]] bool anybody_gone() const { return header_->departures.load() != 0; }
  [[nodiscard]] bool is_gone(int rank) const { return states_[rank].fate.load() != 0; }
  /// Throws DepartureError for the first of `ranks` to have gone, if any has. Later departures are
  /// usually its consequence.
  void require_present(std::span<const int> ranks) const;

  /// See Transport::leave. Not for concurrent calls.
  void leave(const Departure& departure);

  /// See NoteCarrier. These number the ranks within the whole job.
  bool post(int job_rank, std::string_view note);
  std::vector<Note> collect();

 private:
  struct alignas(128) Header {
    std::atomic<std::uint32_t> departures;
    std::atomic<std::size_t> claimed;
  };
  struct alignas(128) State {
    std::atomic<std::uint32_t> bell;
    std::atomic<std::uint32_t> sleepers;
    /// 0 while present; then twice its place in the order of departures, plus 1 if it died.
    std::atomic<std::uint32_t> fate;
    /// Unless it died: its Departure, encoded and stored before its fate.
    std::array<char, Departure::kMaxBytes> departure;
  };

  void ring_sleeper(int rank) const;
  void record_departure(int rank, bool died) const;
  void watch_sockets() const;

  int rank_;
  Meeting meeting_;
  std::vector<std::string> names_;
  std::shared_ptr<std::byte> mapping_;
  Header* header_;
  State* states_;
  /// Held while the sockets are used for notes, or closed.
  std::mutex sockets_mutex_;
  /// By rank: its last note has been read.
  std::vector<bool> exhausted_;
  FileDescriptor stop_watching_;
  std::thread watcher_;
};

}  // namespace roundel::shm

#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/task.h"
#include "transport/shm/host.h"

namespace roundel::shm {

/// Where everything lies in one process set's shared memory. It follows from two numbers that all
/// ranks agree on, and does not depend on the size of any tensor.
struct Layout {
  Layout(std::size_t members, std::size_t staging_bytes);

  /// The most that one member passes to another in one lane and one step.
  std::size_t lane_bytes;
  std::size_t mailbox_bytes;
  std::size_t mailboxes_at;
  std::size_t boards_at;
  std::size_t trays_at;
  std::size_t total_bytes;
};

/// One process set's shared memory, and the rules for who may touch which part of it.
///
/// Members move in *steps*, each ended by a barrier. During a step a member may use
///  - its *tray* for each peer. Two members share two trays and swap them at every barrier, so each
///    finds there what the other left. A tray is read and then overwritten by the same core, which
///    is up to four times as fast as a buffer that one core only writes and another only reads;
///  - its *board*, which every peer may read during the next step.
///
/// Messages go through separate *mailboxes* and need no barrier of their own.
class Arena {
 public:
  static constexpr std::size_t kLanes = 2;

  Arena(std::shared_ptr<Host> host, std::vector<int> ranks, const Layout& layout,
        std::size_t offset);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  [[nodiscard]] const Host& host() const { return *host_; }
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }
  [[nodiscard]] std::size_t size() const { return ranks_.size(); }
  [[nodiscard]] std::size_t self() const { return self_; }
  /// The other members, starting with the next, so that they do not all turn to the same one.
  [[nodiscard]] std::span<const std::size_t> peers() const { return peers_; }
  [[nodiscard]] std::size_t lane_bytes() const { return layout_.lane_bytes; }

  [[nodiscard]] std::byte* tray(std::size_t peer, std::size_t lane = 0) const;
  [[nodiscard]] std::byte* own_board() const { return board(self_, steps_); }
  [[nodiscard]] const std::byte* board_of(std::size_t peer) const {
    return board(peer, steps_ - 1);
  }

  /// The two halves of a barrier. Between them a member may touch its private memory only.
  void finish_step();
  auto next_step() {
    return Until([this] { return all_arrived(); });
  }

  /// See Channel.
  Task exchange(std::string_view message, std::span<std::string> inbox);
  [[nodiscard]] bool exchange_wanted() const;
  [[nodiscard]] std::uint64_t activity() const { return steps_ + letters_; }
  [[nodiscard]] bool any_member_gone() const;
  void require_no_failure() const;
  [[nodiscard]] std::vector<std::size_t> absentees() const;
  void leave(const Departure& departure);

 private:
  /// A short message shares a cache line with the number that announces it.
  struct Mailbox {
    std::atomic<std::uint64_t> letter;
    std::uint64_t message_bytes;

    char* content() { return reinterpret_cast<char*>(this + 1); }
  };

  /// The reason of the first member to leave. Later ones usually follow from it.
  struct Exit {
    std::atomic<std::uint32_t> closed;
    std::atomic<bool> claimed;
    /// Set once `departure` is written.
    std::atomic<bool> recorded;
    std::array<char, Departure::kMaxBytes> departure;
  };
  struct Progress {
    std::atomic<std::uint64_t> steps;
    std::atomic<bool> has_left;
  };

  [[nodiscard]] Progress& progress(std::size_t member) const;
  [[nodiscard]] Exit& exit() const;
  [[nodiscard]] Mailbox& mailbox(std::size_t member, std::uint64_t letter) const;
  [[nodiscard]] std::byte* board(std::size_t member, std::uint64_t step) const;
  [[nodiscard]] bool has_arrived(std::size_t member) const;
  /// Throws DepartureError if somebody never will.
  [[nodiscard]] bool all_arrived() const;
  void ring_peers() const;

  std::shared_ptr<Host> host_;
  std::vector<int> ranks_;
  std::size_t self_;
  std::vector<std::size_t> peers_;
  Layout layout_;
  std::size_t offset_;
  std::shared_ptr<std::byte> memory_;

  std::uint64_t steps_ = 0;
  std::uint64_t letters_ = 0;
  bool awaiting_letters_ = false;
};

}  // namespace roundel::shm

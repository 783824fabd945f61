#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "transport/mpi/api.h"
#include "transport/mpi/note_queue.h"
#include "transport/point_to_point.h"

namespace roundel::mpi {

/// One job's communicator and its unfinished requests. Callers hold the session's mutex.
/// See PointToPoint for the calls of the same names.
class Communicator {
 public:
  /// Blocks until each of `members`, which are ranks in MPI's world, has done the same.
  Communicator(const Api& api, std::span<const int> members);

  [[nodiscard]] int max_tag() const { return max_tag_; }
  /// Blocks. `all` has room for every rank's bytes.
  void allgather(std::span<const std::byte> own, std::span<std::byte> all) const;

  void send(const std::shared_ptr<MessageBuffer>& buffer, std::span<const std::byte> bytes,
            int rank, int tag, PointToPoint::Finish finish);
  void receive(const std::shared_ptr<MessageBuffer>& buffer, std::span<std::byte> bytes, int rank,
               int tag);
  void poll();
  [[nodiscard]] std::span<const PointToPoint::Failure> failures() const { return failures_; }
  void withdraw(int first, int last);
  void close(bool all_well);
  bool post(int rank, std::string_view note);
  std::vector<Note> collect();

  /// Moves data but changes no buffer, so that any thread may call it. After `close` it also takes
  /// the next steps towards freeing the communicator. They need all ranks, and MPICH can crash
  /// in them if one has died, so they are taken only `patience` after `close`.
  void tend(std::chrono::steady_clock::duration patience);
  /// True if all that was sent before `close` has left this process.
  [[nodiscard]] bool flushed() const;
  /// True once every rank has closed it and no message is left, as MPI_Finalize requires.
  [[nodiscard]] bool freed() const { return state_ == State::kFreed; }

 private:
  enum class State : std::uint8_t { kOpen, kClosed, kDraining, kAtBarrier, kFreed };
  enum class Kind : std::uint8_t { kSend, kReceive, kWithdrawn, kClosing };
  struct Transfer {
    std::shared_ptr<MessageBuffer> buffer;
    int rank;
    int tag;
    Kind kind;
  };

  struct Arrival {
    int rank;
    int tag;
    int bytes;
  };
  /// A receive from any rank, which waits here until a probe has found its sender.
  struct OpenReceive {
    std::shared_ptr<MessageBuffer> buffer;
    std::span<std::byte> bytes;
    int tag;
  };

  [[nodiscard]] int closing_tag() const { return max_tag_ + 1; }
  [[nodiscard]] int note_tag() const { return max_tag_ + 3; }
  [[nodiscard]] std::optional<Arrival> probe(int tag) const;
  void match_open_receives();
  void track(int error, Handle request, Transfer transfer);
  void finish(const Transfer& transfer, int error);
  void receive_notes();
  void send_closing_message(int rank);
  void discard_arrivals();

  const Api& api_;
  Handle handle_ = 0;
  int max_tag_ = 0;
  State state_ = State::kOpen;
  /// By rank: a message has gone to it, and the closing one has not.
  std::vector<bool> sent_to_;
  /// By rank: its goodbye has come. It reads nothing more and may be dead, so messages are dropped.
  std::vector<bool> has_left_;
  std::vector<PointToPoint::Failure> failures_;
  std::vector<OpenReceive> open_receives_;
  std::chrono::steady_clock::time_point next_probe_;
  std::chrono::steady_clock::time_point closed_at_;
  NoteQueue notes_;

  /// `requests_` is the array of handles that MPI takes, one for each transfer.
  std::vector<Transfer> transfers_;
  std::vector<std::byte> requests_;
  std::vector<int> finished_;
  std::vector<int> statuses_;
};

}  // namespace roundel::mpi

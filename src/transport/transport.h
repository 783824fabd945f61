#pragma once

// The seam between the engine, which decides what to run, and whatever moves the bytes.
// A *member* is an index into a process set; a *rank* is a number within the whole job.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/arithmetic.h"
#include "core/task.h"
#include "transport/departure.h"
#include "transport/notes.h"
#include "transport/payload.h"
#include "transport/pipe.h"

namespace roundel {

/// What every member knows, and passes alike, about an allgather or alltoall.
struct Traffic {
  /// The longest payload that any member sends to any other.
  std::size_t longest = 0;
  /// The most pieces that a payload may hold.
  std::size_t pieces = 0;
  /// No piece is converted or stands for zeros, so that tensors can be copied as they lie.
  bool verbatim = false;
};

/// For `Channel::eager_bytes`. Every member reads all the others' data, so the more, the less it
/// pays.
constexpr std::size_t eager_share(std::size_t bytes_of_pair, std::size_t members) {
  return std::clamp(2 * bytes_of_pair / members / 8 * 8, kCacheLine, bytes_of_pair);
}

/// The communication of one process set.
///
/// All members run the same tasks in the same order, one at a time. Arguments must outlive the
/// task. A task throws DepartureError if it needs a rank that is gone, and the channel is then
/// dead.
class Channel {
 public:
  virtual ~Channel() = default;

  /// Leaves every member's message, of any length, in `inbox[member]`.
  virtual Task exchange(std::string_view message, std::span<std::string> inbox) = 0;
  /// The most data that is better sent in a message than by a task of its own. A multiple of 8.
  [[nodiscard]] virtual std::size_t eager_bytes() const = 0;
  /// True if another member has begun the next exchange, or if that exchange is bound to fail.
  [[nodiscard]] virtual bool exchange_wanted() const = 0;
  /// For waits outside the channel, on any thread. Throws DepartureError if a member on this host
  /// has failed.
  virtual void require_no_failure() const = 0;
  /// The members that the task which runs is known to wait for.
  [[nodiscard]] virtual std::vector<std::size_t> absentees() const = 0;
  /// As `Transport::leave`, for this channel alone, which runs nothing afterwards.
  virtual void leave(const Departure& departure) = 0;
  /// Grows whenever a task gets anywhere.
  [[nodiscard]] virtual std::uint64_t activity() const = 0;

  /// Folds in member order, so that the bits depend on neither timing nor buffer sizes.
  virtual Task allreduce(const Payload& payload) = 0;
  /// `shares[m]` is reduced into the outputs that member m has for it.
  virtual Task reducescatter(std::span<const Payload> shares) = 0;
  /// Likewise, and those outputs then reach every member's for `shares[m]`. It is an allreduce in
  /// which the owners are given, for pieces that have a step.
  virtual Task reduce_at_owners(std::span<const Payload> shares) = 0;
  /// Member m's inputs for `blocks[m]` reach every member's outputs for it, its own included.
  virtual Task allgather(std::span<const Payload> blocks, Traffic traffic) = 0;
  /// `outgoing[m]` goes to member m, and `incoming[m]` comes from it. A member's `incoming` entry
  /// for itself is copied from its inputs to its outputs.
  virtual Task alltoall(std::span<const Payload> outgoing, std::span<const Payload> incoming,
                        Traffic traffic) = 0;
};

/// What one member has set aside for a new channel.
struct Reservation {
  /// In its host's shared memory, if it is the first member there.
  std::size_t offset = 0;
  /// It has used none of the network's tags from this one on.
  std::int64_t free_tag = 0;
};

class Transport : public NoteCarrier {
 public:
  /// Each member calls this, and then `open_channel` with what all of them got, for one channel at
  /// a time. The job's first channel, of all ranks, needs no reservations.
  virtual Reservation reserve(const std::vector<int>& ranks) = 0;
  virtual std::unique_ptr<Channel> open_channel(const std::vector<int>& ranks,
                                                std::span<const Reservation> by_member) = 0;

  /// A channel of this rank and one other, which each opens when it needs it, and at most once.
  virtual std::unique_ptr<Channel> open_pair_channel(int peer) = 0;

  /// At most once for each peer, which may be this rank.
  virtual std::unique_ptr<Pipe> open_pipe(int rank) = 0;
  virtual void poll_pipes() = 0;

  /// Sleeps until a peer acts, `wake` is called or the time is up; it may also return early.
  /// `still_idle` has the last word, at a point after which no event can be missed.
  virtual void sleep(std::chrono::nanoseconds timeout, const std::function<bool()>& still_idle) = 0;
  /// Wakes this rank's sleepers.
  virtual void wake() = 0;
  /// True if the ranks outnumber their cores, so that spinning would only delay a peer.
  [[nodiscard]] virtual bool oversubscribed() const = 0;

  /// Tells the peers that this rank is gone, and why. After it, no peer trusts what it reads from
  /// this rank's memory, so buffers of unfinished operations may be freed.
  virtual void leave(const Departure& departure) = 0;
};

}  // namespace roundel

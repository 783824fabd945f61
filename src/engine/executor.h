#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/adasum.h"
#include "engine/eager.h"
#include "engine/matcher.h"
#include "engine/membership.h"
#include "transport/transport.h"

namespace roundel {

/// Turns matched operations into work for a channel, and fills in their results.
class Executor {
 public:
  Executor(Channel& channel, const Membership& membership, std::size_t staging_bytes);

  /// Deals with a match that needs nothing more from the peers: a mismatch, a barrier, a join, or
  /// an operation whose data came with its announcements. Returns false for any other.
  bool settle(const Match& match);

  /// True if a match that `settle` left can share one transfer with others of its kind.
  static bool can_fuse(const Match& match);

  /// Runs one match that `settle` left, or several that can fuse.
  Task transfer(std::span<const Match* const> batch);

  /// This rank's operation, or else one without buffers that stands in for it while it has joined.
  Operation& operation_for(const Match& match);

 private:
  bool settle_eagerly(const Match& match);
  Task adasum(const Request& request);
  Task reducescatter(const Request& request);
  Task optimizer_step(const Request& request);
  Task broadcast(const Request& request);
  Task allgather(const Match& match, Operation& operation);
  Task alltoall(const Match& match, Operation& operation);
  /// Allocates an output for `rows[m]` rows from each member m, and appends those to `incoming_`.
  /// `own_rows` is where this rank's are found.
  void expect_rows(Operation& operation, std::size_t operand, const Splits& rows,
                   const std::byte* own_rows);

  Channel& channel_;
  const Membership& membership_;
  std::size_t staging_bytes_;

  // Kept between operations, so that their memory is reused.
  EagerDelivery eager_;
  std::vector<std::string_view> details_;
  Payload payload_;
  std::vector<Payload> outgoing_;
  std::vector<Payload> incoming_;
  std::vector<OwnedStep> owned_steps_;
  std::unique_ptr<Operation> stand_in_;
  std::optional<Adasum> adasum_;
};

}  // namespace roundel

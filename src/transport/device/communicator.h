#pragma once

// The seam between the engine and whatever moves tensors from GPU to GPU. An implementation is a
// folder beside this file, with a Communicator and a Backend.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "cuda/gpu.h"
#include "roundel/config.h"
#include "transport/payload.h"

namespace roundel::device {

/// One collective or message, with the conversions around it.
struct Transfer {
  enum class Kind : std::uint8_t {
    kAllReduce,
    kReduceScatter,
    kReduce,
    kAllGather,
    kBroadcast,
    kSend,
    kReceive,
  };

  Kind kind = Kind::kAllReduce;
  /// In the GPU's memory. For kReduceScatter and kAllGather, the count is that of one member.
  Piece piece;
  /// The root, or the other end. A send to oneself and its receive have the same piece.
  std::size_t member = 0;
};

class Backend;

/// A rank's place in a communicator.
struct Seat {
  int device = 0;
  std::size_t members = 1;
  std::size_t self = 0;
};

/// One rank's end of a connection between the GPUs of a process set, and the stream that it works
/// on. A CommunicatorPool makes and ends it. Any call may throw Error.
///
/// No call waits for a peer, since that wait could not be ended if the peer were lost. So after
/// `connect` and after `begin`, nothing may be done with it until `idle()`.
class Communicator {
 public:
  Communicator(const Backend& backend, const Seat& seat)
      : backend_(backend), members_(seat.members), self_(seat.self), stream_(seat.device) {}
  virtual ~Communicator() = default;

  [[nodiscard]] const Backend& backend() const { return backend_; }
  [[nodiscard]] bool has_peers() const { return members_ > 1; }
  [[nodiscard]] CudaStream stream() const { return stream_.get(); }
  /// Whether it has met its peers, and has not been aborted since.
  [[nodiscard]] virtual bool is_connected() const = 0;

  /// What every member must be told of this one before they connect.
  [[nodiscard]] virtual std::string introduce() const = 0;
  /// Starts to meet the peers, if it has any. The introductions are by member.
  virtual void connect(std::span<const std::string> introductions) = 0;
  /// Goes on with the last call, and returns whether that is over, which says nothing of the GPU.
  /// Throws if the communicator has failed, in which case nothing that it has written is valid.
  virtual bool idle() = 0;
  /// Starts to queue the transfers, as one group. Every member passes ones that fit together.
  virtual void begin(std::span<const Transfer> transfers) = 0;
  /// Queues the conversions that follow the group. Returns the point at which all of it has run.
  virtual cuda::Event end() = 0;
  /// Starts to flush what this rank has sent, which its peers may not have received yet.
  virtual void finalize() {}
  /// Ends its stream's waits for peers, if it can do that at once and by itself. It then fails from
  /// now on, with `reason`.
  virtual void interrupt(std::string_view /*reason*/) noexcept {}
  /// Likewise, for any thread. It calls nothing of the driver's.
  virtual void release_waits() noexcept {}

 protected:
  [[nodiscard]] std::size_t members() const { return members_; }
  [[nodiscard]] std::size_t self() const { return self_; }

 private:
  const Backend& backend_;
  std::size_t members_;
  std::size_t self_;
  cuda::Stream stream_;
};

/// What an implementation knows and does apart from any one communicator.
class Backend {
 public:
  /// For messages.
  [[nodiscard]] virtual std::string_view name() const = 0;
  /// Whether a Transfer can reduce such a piece, whose op is not Adasum.
  [[nodiscard]] virtual bool can_reduce(const Piece& piece) const = 0;

  /// `is_first`: this rank has no other of this kind. Throws Error if there can be none.
  [[nodiscard]] virtual std::unique_ptr<Communicator> make(const Config& config, const Seat& seat,
                                                           bool is_first) const = 0;
  /// Why the members with these introductions, and `ranks`, cannot connect. Empty if they can.
  [[nodiscard]] virtual std::string find_obstacle(std::span<const std::string> /*introductions*/,
                                                  std::span<const int> /*ranks*/) const {
    return "";
  }
  /// Stops those of its own that are still connected after `interrupt`, and may wait for their GPU.
  /// They fail from now on, with `reason`.
  virtual void abort(std::span<Communicator* const> /*communicators*/,
                     std::string_view /*reason*/) const {}

 protected:
  // Trivial, so that a back end is still there while the process exits.
  ~Backend() = default;
};

}  // namespace roundel::device

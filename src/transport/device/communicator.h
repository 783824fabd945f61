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
  /// The root, or the other end.
  std::size_t member = 0;
};

/// One rank's end of a connection between the GPUs of a process set, and the stream that it works
/// on. A CommunicatorPool makes and ends it. Any call may throw Error.
///
/// No call waits for a peer, since that wait could not be ended if the peer were lost. So after
/// `connect` and after `begin`, nothing may be done with it until `idle()`.
class Communicator {
 public:
  Communicator(int device, std::size_t members, std::size_t self)
      : members_(members), self_(self), stream_(device) {}
  virtual ~Communicator() = default;

  [[nodiscard]] bool has_peers() const { return members_ > 1; }
  [[nodiscard]] CudaStream stream() const { return stream_.get(); }
  /// Whether it holds anything that Backend::abort must free.
  [[nodiscard]] virtual bool is_connected() const = 0;

  /// What every member must be told of this one before they connect.
  [[nodiscard]] virtual std::string introduce() const = 0;
  /// Starts to meet the peers, if it has any. The introductions are by member.
  virtual void connect(std::span<const std::string> introductions) = 0;
  /// Whether the last call is over, which says nothing of the GPU. Throws if it has failed.
  [[nodiscard]] virtual bool idle() const = 0;
  /// Starts to queue the transfers, as one group. Every member passes ones that fit together.
  virtual void begin(std::span<const Transfer> transfers) = 0;
  /// Queues the conversions that follow the group. Returns the point at which all of it has run.
  virtual cuda::Event end() = 0;
  /// Starts to flush what this rank has sent, which its peers may not have received yet.
  virtual void finalize() = 0;

 protected:
  [[nodiscard]] std::size_t members() const { return members_; }
  [[nodiscard]] std::size_t self() const { return self_; }

 private:
  std::size_t members_;
  std::size_t self_;
  cuda::Stream stream_;
};

/// What an implementation knows and does apart from any one communicator.
class Backend {
 public:
  /// For messages.
  [[nodiscard]] virtual std::string_view name() const = 0;
  /// Applies its settings as a runtime starts. Throws UsageError if one is malformed.
  virtual void configure(const Config& config) const = 0;
  /// Whether a Transfer can reduce such a piece.
  [[nodiscard]] virtual bool can_reduce(const Piece& piece) const = 0;

  /// `is_first`: no other of this rank's has peers. Throws Error if there can be none.
  [[nodiscard]] virtual std::unique_ptr<Communicator> make(int device, std::size_t members,
                                                           std::size_t self,
                                                           bool is_first) const = 0;
  /// Why the members with these introductions, and `ranks`, cannot connect. Empty if they can.
  [[nodiscard]] virtual std::string find_obstacle(std::span<const std::string> introductions,
                                                  std::span<const int> ranks) const = 0;
  /// Stops what these connected ones of its own are running. They fail from now on, with `reason`.
  virtual void abort(std::span<Communicator* const> communicators,
                     std::string_view reason) const = 0;

 protected:
  // Trivial, so that a back end is still there while the process exits.
  ~Backend() = default;
};

/// The implementation in use. Its definition is the one place outside their folders that names one.
const Backend& backend();

}  // namespace roundel::device

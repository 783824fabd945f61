#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/gpu.h"
#include "transport/device/nccl/api.h"
#include "transport/payload.h"

namespace roundel::nccl {

/// One call to NCCL, with the conversions around it.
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

/// Whether a Transfer can reduce such a piece.
bool can_reduce(const Piece& piece);

/// One rank's end of an NCCL communicator, with the stream that it works on. With one member it
/// only copies, and needs no NCCL. A CommunicatorPool makes and ends it.
///
/// It is in NCCL's non-blocking mode, the only one in which waiting for a lost peer can be ended.
/// So after `connect` and after `begin`, nothing may be done with it until `idle()`.
class Communicator {
 public:
  Communicator(int device, std::size_t members, std::size_t self);

  /// Starts to meet the peers, if it has any.
  void connect(const UniqueId& id);
  /// Within a group of NCCL's. Stops what is running on the GPU, and frees NCCL's half.
  void abort(std::string_view reason);

  [[nodiscard]] bool has_peers() const { return members_ > 1; }
  /// Whether NCCL holds anything for it.
  [[nodiscard]] bool is_connected() const { return handle_ != nullptr; }
  [[nodiscard]] CudaStream stream() const { return stream_.get(); }

  /// Whether NCCL has finished with the last call, which says nothing of the GPU. Throws Error if
  /// the communicator has failed.
  [[nodiscard]] bool idle() const;

  /// Starts to queue the transfers, as one group. Every member passes ones that fit together.
  void begin(std::span<const Transfer> transfers);
  /// Queues the conversions that follow the group. Returns the point at which all of it has run.
  cuda::Event end();

  /// Starts to flush what this rank has sent, which its peers may not have received yet.
  void finalize();

 private:
  /// A transfer, and the buffers that NCCL gets for it, which hold the type on the wire.
  struct Step : Transfer {
    std::size_t sent = 0;
    std::size_t received = 0;
    const std::byte* source = nullptr;
    std::byte* destination = nullptr;
  };

  [[nodiscard]] Step step_for(const Transfer& transfer) const;
  void reserve_scratch(std::size_t bytes);
  /// Chooses the step's buffers, takes any that it lacks from `scratch`, and fills the source.
  void prepare(Step& step, std::byte*& scratch) const;
  void issue(const Step& step) const;
  void copy(const Step& step) const;

  std::size_t members_;
  std::size_t self_;
  cuda::OwnStream stream_;
  /// Used by one group after another, which the stream keeps apart.
  std::shared_ptr<void> scratch_;
  std::size_t scratch_bytes_ = 0;
  std::vector<Step> steps_;
  Handle handle_ = nullptr;
  std::optional<std::string> aborted_because_;
};

}  // namespace roundel::nccl

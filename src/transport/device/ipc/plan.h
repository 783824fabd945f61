#pragma once

// Turns transfers into kernels and meetings. It touches no GPU.
//
// Each member has two *inboxes* in its staging memory for each peer. A member writes a peer's inbox
// and reads only its own. At a *meeting*, two members wait for each other's kernels, and then each
// reads the inbox that the other has just written, and writes the other one. So nobody is still
// reading what is overwritten, and after its last meeting a member needs nothing more of its peers.
//
// An allreduce goes a chunk at a time, of which each member owns one block:
//
//   send each block to its owner ─▶ meet ─▶ reduce, and send the result to all ─▶ meet ─▶ receive
//
// Processes that share a GPU take turns on it, so a meeting costs far more than a kernel. What is
// small, or has two members, is therefore sent whole to everybody, who all reduce it alike.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cuda/launch.h"
#include "transport/device/communicator.h"

namespace roundel::ipc {

/// A bit for each member.
using Members = std::uint32_t;

/// A meeting with `peers`, or if there are none, a launch.
struct Step {
  Members peers = 0;
  cuda::Kernel kernel = cuda::Kernel::kCopy;
  std::uint32_t blocks = 0;
  std::uint32_t parts = 0;
  std::size_t first_part = 0;
};

/// One member's steps. Its memory is reused, so that planning the same again allocates nothing.
class Plan {
 public:
  /// An inbox is a multiple of 16 bytes, and at most 1 GiB.
  Plan(std::size_t members, std::size_t self, std::size_t inbox_bytes);

  void clear();
  /// The transfers are all allreduces, or all reducescatters and reduces, or do not reduce.
  void append(std::span<const device::Transfer> transfers);

  [[nodiscard]] std::span<const Step> steps() const { return steps_; }
  [[nodiscard]] std::span<const cuda::kernels::Part> parts_of(const Step& step) const {
    return std::span(parts_).subspan(step.first_part, step.parts);
  }

 private:
  /// Which members' values a part reads, and whose memory it writes.
  struct Path {
    Members from = 0;
    Members to = 0;
    /// Whether it applies the op and the postscale, rather than just pack or unpack.
    bool reduces = false;
  };

  void sort(const device::Transfer& transfer);
  void append_allreduce(const Payload& whole);
  void append_exchange(bool reduces);
  void add(const Payload& payload, Window window, Path path);
  void add(const Piece& piece, std::size_t offset, Path path);
  void meet(Members peers);

  std::size_t self_;
  Members own_;
  Members everybody_;
  std::size_t inbox_bytes_;

  // By member. What this one keeps is its outgoing payload for itself, which has the outputs too.
  std::vector<Payload> outgoing_;
  std::vector<Payload> incoming_;
  std::vector<Step> steps_;
  std::vector<cuda::kernels::Part> parts_;
};

}  // namespace roundel::ipc

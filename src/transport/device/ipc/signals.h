#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "cuda/kernels/arguments.h"

namespace roundel::ipc {

/// One member's page-locked host memory, which its peers' streams write and its own waits on.
///
/// Interprocess events would order the streams too, but nothing can end a wait for one whose
/// process has died. This the host can simply write.
struct Signals {
  /// A peer's stream writes the number of each meeting to the next slot. With a single slot, a late
  /// write could take back a release. No more meetings than this may be queued at once.
  static constexpr std::uint32_t kSlots = 512;
  static constexpr std::size_t kTestValues = 256;

  /// Random, so that a peer knows that it has found the right memory.
  std::uint64_t token;
  /// This member has let its stream run on without its peers, so what it sends is not valid.
  std::atomic<std::uint32_t> gave_up;
  /// The operands of the self-test.
  alignas(16) std::array<std::array<float, kTestValues>, 2> test;
  /// By peer.
  std::array<std::array<std::atomic<std::uint32_t>, kSlots>, cuda::kernels::kMostMembers> arrivals;
};

/// A process's view of some member's Signals, from the host and from one GPU.
///
/// They lie in System V shared memory, which the kernel removes with its last user, and whose users
/// it counts. Any call may throw Error.
class SharedSignals {
 public:
  /// Makes new ones, all zeros but for the token.
  explicit SharedSignals(int device);
  SharedSignals(int device, int id, std::uint64_t token);
  SharedSignals(const SharedSignals&) = delete;
  SharedSignals& operator=(const SharedSignals&) = delete;
  ~SharedSignals();

  [[nodiscard]] int id() const { return id_; }
  [[nodiscard]] bool has_other_users() const;
  Signals* operator->() const { return host_.get(); }
  /// The GPU's address of one of their fields.
  [[nodiscard]] std::byte* on_gpu(const void* field) const;

 private:
  struct Detach {
    void operator()(Signals* signals) const;
  };

  void attach();
  void map_to_gpu();

  int device_;
  int id_;
  std::unique_ptr<Signals, Detach> host_;
  void* on_gpu_ = nullptr;
};

}  // namespace roundel::ipc

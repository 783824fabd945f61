#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/device/communicator.h"
#include "transport/device/ipc/plan.h"
#include "transport/device/ipc/staging.h"

namespace roundel::ipc {

/// Runs a Plan among processes of one host, which map each other's staging memory by CUDA IPC.
///
/// A meeting is a write and a wait in each member's stream, so neither the hosts nor a kernel wait.
/// With one member there is no meeting and no staging.
class Communicator final : public device::Communicator {
 public:
  Communicator(const device::Backend& backend, const device::Seat& seat, std::size_t staging_bytes);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() override;

  [[nodiscard]] bool is_connected() const override { return is_open_ && !interrupted_because_; }
  [[nodiscard]] std::string introduce() const override;
  /// It is not idle until a self-test has passed.
  void connect(std::span<const std::string> introductions) override;
  bool idle() override;
  void begin(std::span<const device::Transfer> transfers) override;
  cuda::Event end() override { return cuda::Event(stream()); }
  void interrupt(std::string_view reason) noexcept override;
  void release_waits() noexcept override;

 private:
  struct Peer {
    std::size_t member = 0;
    /// The numbers of the last meeting that is queued, and of the last that it is known to have
    /// reached.
    std::uint32_t queued = 0;
    std::uint32_t reached = 0;
    /// By slot of a queued meeting: how many commands had been queued before it.
    std::array<std::uint64_t, Signals::kSlots> commands_before{};
  };

  /// Returns whether all steps are queued.
  bool queue_steps();
  [[nodiscard]] bool has_room();
  /// Returns whether the peer has reached every meeting that is queued.
  bool follow(Peer& peer) const;
  void queue_launch(const Step& step);
  void queue_meeting(Members members);

  void begin_self_test();
  void check_self_test() const;
  [[nodiscard]] float test_value(std::size_t member, std::size_t round, std::size_t index) const;

  Plan plan_;
  std::size_t next_step_ = 0;
  std::uint64_t commands_ = 0;
  std::vector<Peer> peers_;
  std::unique_ptr<Staging> staging_;
  cuda::kernels::Parts arguments_{};
  bool is_open_ = false;
  bool is_testing_ = false;
  std::optional<cuda::Event> test_end_;
  std::optional<std::string> interrupted_because_;
};

}  // namespace roundel::ipc

#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/log.h"
#include "engine/alarm.h"
#include "engine/executor.h"
#include "engine/gpu_work.h"
#include "engine/launch_order.h"
#include "engine/wait_releaser.h"
#include "transport/device/communicator_pool.h"

namespace roundel {

/// What the process sets of one rank have in common. For the thread that drives the engine.
struct SharedGpuState {
  LaunchOrder order;
  device::CommunicatorPool communicators;
  /// This one is for any thread.
  WaitReleaser releaser;
};

/// Runs the matched operations in which some member has tensors on a CUDA GPU.
///
/// They go through a communicator where one can run them, and otherwise through host memory. That
/// choice rests only on what all members have been told, so all make the same one. Nothing here
/// waits for a GPU, but to copy to or from the host.
class GpuExecutor {
 public:
  GpuExecutor(int set, Channel& channel, Executor& host, const Membership& membership,
              const Config& config, SharedGpuState& shared, std::function<void()> wake);
  GpuExecutor(const GpuExecutor&) = delete;
  GpuExecutor& operator=(const GpuExecutor&) = delete;
  /// Call `wind_down` first.
  ~GpuExecutor();

  static bool is_needed(const Match& match);
  /// Whether two such matches can be launched as one group.
  static bool can_fuse(const Match& first, const Match& second);

  /// Leaves `gpu_work` in each of this rank's operations that is launched, rather than run.
  Task transfer(std::span<const Match* const> batch);

  /// Throws Error if a communicator has failed, or DepartureError if a lost rank is the cause.
  void check() const;
  /// Has the engine poll again soon.
  void poll_soon() { alarm_.set(); }
  /// All that has been launched so far.
  [[nodiscard]] std::shared_ptr<GpuWork> launched() const;
  /// Gives what has been launched a little time to end and to reach the peers. Blocks.
  /// Returns false if a kernel is left, which only aborting every communicator can stop.
  bool wind_down() noexcept;

 private:
  using Clock = std::chrono::steady_clock;
  /// By member, the number of its GPU, or Announcement::kNoGpu if it has joined.
  using Gpus = std::vector<int>;
  /// Nothing while this member is not ready; then what is wrong, which may be nothing.
  using Readiness = std::function<std::optional<std::string>()>;

  struct Clique {
    Gpus gpus;
    /// Null if these GPUs go through host memory.
    device::Communicator* communicator = nullptr;
  };

  /// Nothing if no communicator can run the match, whatever the GPUs.
  static std::optional<Gpus> gpus_of(const Match& match);
  [[nodiscard]] device::Communicator* find_communicator(const Gpus& gpus) const;

  void retire(device::Communicator* communicator) noexcept;
  bool is_idle(device::Communicator& communicator) const;

  Task connect(Gpus gpus);
  /// Leaves a communicator in `connecting_` if it can make one, and in `fault_` why that is of no
  /// use.
  Task connect_by(const device::Backend& backend, int gpu);
  std::string write_introduction(const device::Backend& backend, int gpu);
  /// By member, from `inbox_`. Leaves in `fault_` the first reason, if any, not to connect.
  std::vector<std::string> read_introductions(const device::Backend& backend);
  /// Ends when every member is ready, or one is at fault, which `fault_` then names. Members report
  /// at intervals, so that the channel notices a lost one.
  Task await_members(Readiness readiness);

  /// Ends when no launch of another process set comes first.
  Task await_turn(LaunchOrder::Ticket& ticket);
  Task launch(device::Communicator& communicator, std::span<const Match* const> batch);
  Task stage(const Match& match);

  const int set_;
  Channel& channel_;
  Executor& host_;
  const Membership& membership_;
  const Config& config_;
  SharedGpuState& shared_;
  const Log log_;

  std::vector<std::string> inbox_;
  std::string fault_;
  std::vector<const Match*> launchable_;
  std::vector<device::Transfer> transfers_;
  /// In order of creation, which is the same on every member.
  std::list<Clique> cliques_;
  device::Communicator* connecting_ = nullptr;
  /// By GPU, for copies to and from the host.
  std::map<int, cuda::Stream> copy_streams_;
  Alarm alarm_;
};

}  // namespace roundel

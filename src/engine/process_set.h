#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "engine/executor.h"
#include "engine/matcher.h"
#include "engine/membership.h"
#include "engine/operation.h"
#include "engine/replicas/monitor.h"
#include "engine/shortcut.h"
#include "engine/watch/status.h"
#include "roundel/config.h"
#include "transport/transport.h"

namespace roundel {

class GpuExecutor;
struct SharedGpuState;

/// One process set's operations on this rank, from submission to completion.
///
/// Members work in *rounds*: each tells all the others what it has newly submitted, then all run
/// what that has made ready. A member starts a round when it has news, and answers another's when
/// it has anything unfinished. One with nothing unfinished is never disturbed, since no operation
/// can complete without it anyway.
class ProcessSet : public std::enable_shared_from_this<ProcessSet> {
 public:
  /// `channel` is null if `rank` is not among `ranks`.
  ProcessSet(int id, std::vector<int> ranks, int rank, std::unique_ptr<Channel> channel,
             std::size_t staging_bytes);

  /// For operations on GPUs, which the transport does not see. Call it before the set is shared.
  /// The references must outlive the set's closing. `wake` ends the engine's sleep, from any
  /// thread.
  void serve_devices(const Config& config, SharedGpuState& shared, std::function<void()> wake) {
    config_ = &config;
    shared_ = &shared;
    wake_ = std::move(wake);
  }

  // For any thread.

  /// Waits for the GPUs to finish what was launched, which peers need even if this rank does not.
  /// Another thread must be driving the engine.
  void await_devices() const;

  [[nodiscard]] int id() const { return id_; }
  [[nodiscard]] const std::vector<int>& ranks() const { return membership_.ranks; }
  /// Whether its members made it by themselves, so that other ranks do not know of it.
  [[nodiscard]] bool is_members_own() const { return id_ < 0; }
  [[nodiscard]] bool included() const { return membership_.self < membership_.size(); }
  /// Throws UsageError unless `included()`.
  [[nodiscard]] const Membership& membership() const;
  [[nodiscard]] ReplicaCheck& replica_check() { return replicas_; }
  /// Returns false if the name is in flight. Throws whatever the set was closed with.
  [[nodiscard]] bool enqueue(std::shared_ptr<Operation> operation);
  /// Null while it is open.
  [[nodiscard]] std::exception_ptr closure() const;
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  // For the thread that drives the engine. What ends, well or badly, is added to `finished`.

  enum class Outcome : std::uint8_t { kNotTried, kFinished, kAnnounced };
  /// Tries to complete a request on the spot, waiting so long for the peers' answers; see
  /// Shortcut. After `kAnnounced`, `adopt` must follow with the same request.
  Outcome try_shortcut(const Request& request, Result& result, std::chrono::nanoseconds patience);
  void adopt(std::shared_ptr<Operation> operation);

  /// Does all that can be done without waiting. Returns whether that was anything.
  bool advance(Operations& finished);
  /// Makes the next `advance` throw a Departure from the set, if `waited` has reached the timeout.
  void expire_if_late(const Request& request, std::chrono::nanoseconds waited,
                      watch::Snapshot& snapshot);
  /// Tells the other members. `close` must follow.
  void leave(const Departure& departure);
  /// Fails everything that is unfinished, or is submitted later, with `reason`.
  void close(const std::exception_ptr& reason, Operations& finished);
  /// Adds what is unfinished here to `snapshot`, unless the set is closed or has no part for this
  /// rank.
  void inspect(Operation::Time now, watch::Snapshot& snapshot);
  [[nodiscard]] const Operations& unfinished() const { return unfinished_; }

 private:
  struct Connection {
    Connection(std::unique_ptr<Channel> opened, const Membership& membership,
               std::size_t staging_bytes);
    Connection(const Connection&) = delete;
    Connection& operator=(const Connection&) = delete;
    ~Connection();

    std::unique_ptr<Channel> channel;
    Matcher matcher;
    Executor executor;
    Shortcut shortcut;
    /// Made when first needed.
    std::unique_ptr<GpuExecutor> gpus;
    // Declared last, so that they are abandoned before what they use goes away.
    Task exchange;
    Task round;
  };

  void take_submissions();
  void track(std::shared_ptr<Operation> operation);
  void write_announcements();
  Task run_round(Connection& connection);
  /// Settles matches from `begin` on, and leaves in `batch_` the next that need one transfer.
  /// Returns the end of the matches that are over once that has run.
  std::size_t plan_batch(Executor& executor, std::size_t begin);
  Task transfer_batch(Connection& connection);
  /// Finishes an operation whose match is over, or else leaves it to its GPU.
  void conclude(Operation& operation);
  void finish(Operation& operation);
  /// Lets the caller use the operation's name again, or submit more after a join.
  void release_claims(const Operation& operation);
  void watch_gpu_work();
  /// Finishes what the GPUs end soon, and marks the rest as aborted.
  void abort_gpu_work(const std::exception_ptr& reason);

  int id_;
  int rank_;
  Membership membership_;
  const Config* config_ = nullptr;
  SharedGpuState* shared_ = nullptr;
  std::function<void()> wake_;

  std::atomic<std::chrono::milliseconds> timeout_{};
  std::optional<Departure> expiry_;

  mutable std::mutex mutex_;
  Operations submitted_;                        // Guarded by mutex_.
  std::unordered_set<std::string_view> names_;  // Guarded by mutex_.
  std::exception_ptr closed_;                   // Guarded by mutex_.
  std::atomic<bool> has_submissions_ = false;

  Operations unfinished_;
  Operations finished_;
  /// Those of `unfinished_` that are left to a GPU, oldest first.
  std::deque<Operation*> on_gpu_;
  std::atomic<bool> has_gpu_work_ = false;
  std::deque<Operation*> unannounced_;
  /// While a join is pending this rank stands in for everything, so it must announce nothing.
  bool joining_ = false;
  std::uint64_t matches_ = 0;
  std::vector<Operation*> announcing_;
  std::string outbox_;
  std::vector<std::string> inbox_;
  std::vector<Match> ready_;
  std::vector<const Match*> batch_;
  replicas::Monitor replicas_;
  std::unique_ptr<Connection> connection_;
};

}  // namespace roundel

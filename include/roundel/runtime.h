#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/config.h"
#include "roundel/export.h"
#include "roundel/group.h"

namespace roundel {

class ReplicaCheck;

/// One rank's membership of a job. Any thread may use it, and a process may hold several.
class ROUNDEL_API Runtime {
 public:
  /// Blocks until every rank of the job has arrived, or throws PeerLostError.
  explicit Runtime(const Config& config = Config::from_environment());
  explicit Runtime(std::shared_ptr<Engine> engine);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  Runtime(Runtime&&) = delete;
  Runtime& operator=(Runtime&&) = delete;
  ~Runtime();

  [[nodiscard]] const Placement& placement() const;
  /// As it was given, with the placement and the hosts that the ranks have found.
  [[nodiscard]] const Config& config() const;
  /// How many hosts a group's members are on.
  [[nodiscard]] int count_hosts(const Group& group) const;

  /// The group of all ranks.
  [[nodiscard]] const Group& world() const { return world_; }
  [[nodiscard]] std::optional<Group> find_process_set(int id) const;
  /// Null if the check is switched off, or this rank has no peer in a set of that id.
  [[nodiscard]] std::shared_ptr<ReplicaCheck> replica_check(int process_set) const;

  /// Every rank of the job makes these two calls, member or not, in the same order.
  Group add_process_set(std::vector<int> ranks);
  void remove_process_set(const Group& group);

  /// Only the members make this call, in the same order. Several such groups may have the same
  /// ranks, and are independent of each other. `Group::leave` frees one.
  Group make_group(std::vector<int> ranks);

  /// Leaves the job without waiting for anybody. This rank's unfinished operations fail with
  /// ShutdownError, and those of other ranks that need it fail with PeerLostError.
  void shutdown();
  /// Shuts down, and tells the launcher and the other ranks that this one has failed, and why.
  void fail(std::string_view cause);

  /// Records every rank's operations in a Chrome trace, which rank 0 writes at `path`. It is enough
  /// that rank 0 calls these, but the others then follow a moment later.
  void start_timeline(const std::string& path, bool mark_cycles = false);
  void stop_timeline();

 private:
  std::shared_ptr<Engine> engine_;
  Group world_;
};

// The process-wide runtime, which all framework adapters in a process share.

/// Starts it, by default from the environment, unless it is running. May follow `shutdown()`.
ROUNDEL_API std::shared_ptr<Runtime> init();
ROUNDEL_API std::shared_ptr<Runtime> init(const Config& config);
ROUNDEL_API void shutdown();
/// As `Runtime::fail`. If it is not running, this only tells the launcher.
ROUNDEL_API void fail(std::string_view cause);
ROUNDEL_API bool is_initialized();
/// Throws NotInitializedError unless it is running.
ROUNDEL_API std::shared_ptr<Runtime> current_runtime();

/// Opens the launcher's MPI library, so that other code which looks for one finds it loaded.
ROUNDEL_API void load_mpi(const Config& config = Config::from_environment());
/// Starts the launcher's MPI for the program's own use, as a job on several hosts does by itself.
/// Every rank of the launcher calls it. MPI then ends as the process exits.
ROUNDEL_API void start_mpi(const Config& config = Config::from_environment());
/// For a program that calls MPI_Finalize itself, just before that: leaves any job that spans hosts,
/// and ends Roundel's threads that call MPI.
ROUNDEL_API void leave_mpi();
/// Whether the program's threads may call MPI while Roundel's do.
ROUNDEL_API bool mpi_threads_supported(const Config& config = Config::from_environment());

ROUNDEL_API std::string_view version();

}  // namespace roundel

#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "roundel/export.h"

namespace roundel {

class Interpreter;
class Store;

inline constexpr int kMaxRanksPerHost = 512;

enum class LogLevel : std::uint8_t { kTrace, kDebug, kInfo, kWarning, kError, kFatal };

/// Whether a rank reads a peer's tensor straight from that peer's memory (`process_vm_readv`).
/// Where the system forbids that, data is staged through shared memory whatever this says.
enum class DirectRead : std::uint8_t { kAuto, kNever, kAlways };

/// How tensors on CUDA GPUs travel. `kAuto` is CUDA IPC where ranks share a GPU, and else NCCL.
/// `kIpc` is CUDA IPC for every process set that lies on one host. `kHost` is through host memory.
enum class GpuTransport : std::uint8_t { kAuto, kIpc, kHost };

/// What started the process. `kMpich` is any launcher of that family, such as Intel MPI's.
enum class Launcher : std::uint8_t { kNone, kRoundel, kTorchrun, kOpenMpi, kMpich, kSlurm };

constexpr bool provides_mpi(Launcher launcher) { return launcher >= Launcher::kOpenMpi; }

/// Where a process stands in its job. The default is rank 0 of 1.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int cross_rank = 0;
  int cross_size = 1;
  /// Every host has the same number of ranks.
  bool homogeneous = true;
};

struct ROUNDEL_API Config {
  /// A runtime needs only the rank and the size, and works out the rest. A size of 0 stands for
  /// whatever the launcher's MPI says.
  Placement placement{};
  /// For a job on one host: shared by its ranks and by no other job there. Without it the ranks
  /// meet through the launcher's MPI.
  std::string job_id{};
  Launcher launcher = Launcher::kNone;
  /// The launcher offers MPICH's start-up protocol, as `srun --mpi=pmi2` does.
  bool launcher_speaks_pmi = false;
  /// `roundel run` watches this rank through mpirun, and ends the job if it fails.
  bool supervised = false;
  /// Those of the launcher's ranks that form this job, in the order of their ranks in it. Empty
  /// means all.
  std::vector<int> members{};
  /// By rank: its host, numbered by lowest rank. The runtime fills it in.
  std::vector<int> hosts{};
  /// By host. The runtime fills it in.
  std::vector<std::string> host_names{};

  /// The path of the MPI library. Empty means the launcher's.
  std::string mpi_library{};
  /// Whether MPI is started such that the program's threads can use it beside Roundel's.
  bool mpi_threads = true;

  /// Shared memory for each rank and process set. All ranks must agree on it.
  std::size_t staging_bytes = std::size_t{1} << 20;
  /// All ranks must agree on it.
  DirectRead direct_read = DirectRead::kAuto;
  /// For the adapters: how much of a step's gradients to send between hosts at a time. All ranks
  /// must agree on it.
  std::optional<std::int64_t> bucket_bytes{};
  /// By local rank: the CPU of the progress thread. Empty leaves it with the process's.
  std::vector<int> progress_cpus{};

  /// For the adapters: whether replicas are compared as they train.
  bool check_replicas = true;

  /// How long to wait for the other ranks to start.
  std::chrono::milliseconds start_timeout = std::chrono::seconds(120);
  /// How long an operation may wait before a warning names the late ranks. Zero turns that off,
  /// and the search for deadlocks with it.
  std::chrono::milliseconds stall_warning = std::chrono::seconds(60);
  /// How long an operation may wait before it fails and the job ends. Zero is for ever.
  std::chrono::milliseconds stall_shutdown{};
  /// How long a rank's heartbeat may be missing before the job ends. Zero is for ever.
  std::chrono::milliseconds peer_timeout = std::chrono::seconds(60);
  std::shared_ptr<Interpreter> interpreter{};

  /// The file in which rank 0 writes the timeline from the start. Empty means none.
  std::string timeline{};
  bool timeline_marks_cycles = false;
  /// Whether to say, at shutdown, where this rank's time went.
  bool summary = false;
  /// Where `roundel run` listens for that, and for the cause of a failure.
  std::string report_socket{};

  LogLevel log_level = LogLevel::kWarning;
  bool log_time = false;
  /// The variables that are set but mean nothing to Roundel. Rank 0 says so.
  std::vector<std::string> idle_settings{};

  /// All ranks must agree on it.
  GpuTransport gpu_transport = GpuTransport::kAuto;
  /// GPU memory for each rank and process set that uses CUDA IPC. All ranks must agree on it.
  std::size_t gpu_staging_bytes = std::size_t{64} << 20;

  /// If set, the ranks meet through it, whatever launched them; see store.h.
  std::shared_ptr<Store> store{};

  /// Reads the launcher's variables and the ROUNDEL_* and HOROVOD_* settings.
  /// Throws UsageError, naming the variable, if one is malformed.
  static Config from_environment();
  /// Likewise, for rank `rank` of `size` that meet through a store. No launcher is needed.
  static Config from_environment(std::shared_ptr<Store> store, int rank, int size);
};

}  // namespace roundel

#include "core/launchers.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include "core/settings.h"

namespace roundel {
namespace {

constexpr int kMaxRanks = 1 << 24;

struct LauncherVariables {
  Launcher launcher;
  /// Set by this launcher alone.
  std::string_view mark;
  std::string_view rank;
  std::string_view size;
  std::string_view local_size;
};

constexpr LauncherVariables kOurs{Launcher::kRoundel, "ROUNDEL_SIZE", "ROUNDEL_RANK",
                                  "ROUNDEL_SIZE", "ROUNDEL_LOCAL_SIZE"};

// Innermost first: torchrun may be a rank of mpirun, and mpirun starts its daemons by srun.
constexpr std::array kOthers{
    LauncherVariables{Launcher::kTorchrun, "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE",
                      "LOCAL_WORLD_SIZE"},
    LauncherVariables{Launcher::kOpenMpi, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
                      "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    LauncherVariables{Launcher::kMpich, "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE",
                      "MPI_LOCALNRANKS"},
    LauncherVariables{Launcher::kSlurm, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID",
                      "SLURM_STEP_NUM_TASKS", ""},
    LauncherVariables{Launcher::kMpich, "PMI_SIZE", "PMI_RANK", "PMI_SIZE", ""},
};

struct RankVariable {
  std::string_view name;
  /// Whose MPI knows the size of such a job, if any does.
  Launcher launcher = Launcher::kNone;
  /// Set by some versions of that launcher.
  std::string_view size{};
};

// What is left when none of the launchers above has shown itself.
constexpr std::array kLoneRanks{
    RankVariable{"PALS_RANKID", Launcher::kMpich},                                 // HPE's mpiexec
    RankVariable{"ALPS_APP_PE", Launcher::kMpich},                                 // Cray's aprun
    RankVariable{"MV2_COMM_WORLD_RANK", Launcher::kMpich, "MV2_COMM_WORLD_SIZE"},  // mpirun_rsh
    RankVariable{"MPIRUN_RANK", Launcher::kMpich, "MPIRUN_NPROCS"},
    RankVariable{"PMI_RANK", Launcher::kMpich},
    RankVariable{"PMI_ID", Launcher::kMpich},
    RankVariable{"JSM_NAMESPACE_RANK", Launcher::kOpenMpi, "JSM_NAMESPACE_SIZE"},  // IBM's jsrun
    RankVariable{"OMPI_COMM_WORLD_RANK", Launcher::kOpenMpi},
    RankVariable{"PMIX_RANK", Launcher::kOpenMpi},
    RankVariable{"FLUX_TASK_RANK", Launcher::kNone, "FLUX_JOB_SIZE"},
    RankVariable{"MP_CHILD", Launcher::kNone, "MP_PROCS"},  // IBM's poe
    RankVariable{"MPI_RANKID", Launcher::kNone, "MPI_NRANKS"},
    RankVariable{"ROUNDEL_RANK"},
    RankVariable{"HOROVOD_RANK", Launcher::kNone, "HOROVOD_SIZE"},
    RankVariable{"RANK", Launcher::kNone, "WORLD_SIZE"},
    RankVariable{"LOCAL_RANK", Launcher::kNone, "WORLD_SIZE"},
};

/// Slurm's and PBS's. A batch script, which is alone, has 0.
constexpr std::array kTaskNumbers{"SLURM_PROCID", "PBS_VNODENUM"};
constexpr std::array kLoneSizes{"HOROVOD_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"};

class LauncherReader {
 public:
  LauncherReader(const Environment& environment, const LauncherVariables& variables)
      : environment_(environment), variables_(variables) {}

  void read(Config& config) const {
    config.launcher = variables_.launcher;
    config.launcher_speaks_pmi = environment_.get("PMI_FD").has_value();
    config.supervised = environment_.get("ROUNDEL_SUPERVISED").has_value();
    Placement& placement = config.placement;
    placement.size = placement.local_size = parse_number(required(variables_.size), 1, kMaxRanks);
    placement.rank = placement.local_rank =
        parse_number(required(variables_.rank), 0, placement.size - 1);
    if (placement.size == 1) return;
    if (on_one_host(placement.size)) {
      config.job_id = job_id();
    } else if (!provides_mpi(config.launcher)) {
      throw UsageError(fmt::format(
          "{} is less than {}, but a job reaches several hosts only through MPI; start it with "
          "`roundel run -H`, mpirun or srun{}",
          variables_.local_size, variables_.size,
          config.launcher == Launcher::kTorchrun
              ? ", or import roundel.torch before init(), to use PyTorch's store instead"
              : ""));
    }
  }

 private:
  [[nodiscard]] Environment::Setting required(std::string_view variable) const {
    if (auto found = environment_.get(variable)) return *found;
    throw UsageError(fmt::format("{} is set but {} is not; start the job with `roundel run`",
                                 variables_.mark, variable));
  }

  [[nodiscard]] bool on_one_host(int size) const {
    if (variables_.launcher == Launcher::kSlurm) {
      return parse_number(required("SLURM_STEP_NUM_NODES"), 1, kMaxRanks) == 1;
    }
    const auto local_size = environment_.get(variables_.local_size);
    if (!local_size) return !provides_mpi(variables_.launcher);
    return parse_number(*local_size, 1, size) == size;
  }

  [[nodiscard]] std::string job_id() const {
    switch (variables_.launcher) {
      case Launcher::kTorchrun:
        return fmt::format("torchrun-{}-{}", required("MASTER_PORT").value,
                           required("TORCHELASTIC_RESTART_COUNT").value);
      case Launcher::kOpenMpi:
        return open_mpi_job_id();
      case Launcher::kMpich:
        return hydra_job_id();
      case Launcher::kSlurm:
        return fmt::format("slurm-{}.{}", required("SLURM_JOB_ID").value,
                           required("SLURM_STEP_ID").value);
      default:
        return required("ROUNDEL_JOB_ID").value;
    }
  }

  // The job's name comes from mpirun's host name and pid, which containers repeat. Those that share
  // the host's network also share its sockets, but then their daemons listen at different ports.
  [[nodiscard]] std::string open_mpi_job_id() const {
    const auto name = environment_.get("PMIX_NAMESPACE");
    if (!name) return "";
    const auto daemon = environment_.get("PMIX_SERVER_URI2");
    if (!daemon) return name->value;
    return fmt::format("{}-{}", name->value, daemon->value.substr(daemon->value.rfind(':') + 1));
  }

  // Hydra names its job in no variable, but runs one proxy for each job and host, which made the
  // PMI socket. Asking the kernel for the maker, unlike asking the proxy for the job's name, cannot
  // disturb an MPI library that shares the socket.
  [[nodiscard]] std::string hydra_job_id() const {
    const auto socket = environment_.get("PMI_FD");
    ucred maker{};
    socklen_t bytes = sizeof maker;
    if (!socket ||
        getsockopt(parse_number(*socket, 0, std::numeric_limits<int>::max()), SOL_SOCKET,
                   SO_PEERCRED, &maker, &bytes) != 0 ||
        maker.pid <= 0) {
      return "";
    }
    // Containers that share the host's network share its sockets, and repeat each other's pids.
    struct stat processes{};
    stat("/proc/self/ns/pid", &processes);
    return fmt::format("hydra-{}-{}", processes.st_ino, maker.pid);
  }

  const Environment& environment_;
  const LauncherVariables& variables_;
};

const LauncherVariables* innermost_launcher(const Environment& environment) {
  const auto* other = std::ranges::find_if(kOthers, [&](const LauncherVariables& each) {
    return environment.get(each.mark).has_value();
  });
  const bool has_other = other != kOthers.end();
  if (!environment.get(kOurs.mark)) return has_other ? other : nullptr;
  // `roundel run`, which alone sets this socket, removes every outer launcher's variables but
  // Slurm's. So any others come from a launcher that its rank has started.
  const bool other_is_inner =
      has_other && other->launcher != Launcher::kSlurm && environment.get("ROUNDEL_REPORT_SOCKET");
  return other_is_inner ? other : &kOurs;
}

/// A process that looks like one of several must not take itself for rank 0 of 1 and train alone.
void read_lone_variables(const Environment& environment, Config& config) {
  const auto number = [&](std::string_view variable, int least) -> std::optional<int> {
    const auto found = environment.get(variable);
    // Scripts for PyTorch write -1 for "not distributed".
    if (!found || found->value == "-1") return std::nullopt;
    return parse_number(*found, least, kMaxRanks);
  };
  const auto refuse = [&](std::string_view variable) {
    throw UsageError(fmt::format(
        "{}={} comes from a launcher that Roundel does not support; start the job with `roundel "
        "run`, mpirun or srun, or a process that is to run alone with `roundel run -np 1`",
        variable, number(variable, 0).value_or(0)));
  };
  for (const RankVariable& variable : kLoneRanks) {
    const std::optional<int> rank = number(variable.name, 0);
    if (!rank) continue;
    const std::optional<int> size = number(variable.size, 1);
    if (rank == 0 && size == 1) continue;
    if (!provides_mpi(variable.launcher)) refuse(size > 1 ? variable.size : variable.name);
    config.launcher = variable.launcher;
    config.placement.rank = *rank;
    config.placement.size = size.value_or(kSizeFromMpi);
    return;
  }
  for (const std::string_view variable : kTaskNumbers) {
    if (number(variable, 0) > 0) refuse(variable);
  }
  for (const std::string_view variable : kLoneSizes) {
    if (number(variable, 1) > 1) refuse(variable);
  }
}

}  // namespace

void read_launcher(const Environment& environment, Config& config) {
  if (const LauncherVariables* const variables = innermost_launcher(environment)) {
    return LauncherReader(environment, *variables).read(config);
  }
  read_lone_variables(environment, config);
}

}  // namespace roundel

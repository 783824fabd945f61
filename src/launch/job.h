#pragma once

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <string>

#include "core/environment.h"
#include "launch/hosts.h"
#include "launch/mpirun/ssh.h"
#include "launch/report/output.h"
#include "launch/supervisor.h"
#include "os/words.h"

namespace roundel::launch {

/// What matters only if mpirun starts the ranks.
struct MpiOptions {
  /// Even for a job on this host alone.
  bool required = false;
  SshOptions ssh;
  /// Names or subnets. Each host uses those that it has.
  Words interfaces;
  Words arguments;
  Words binding_arguments;
};

struct Job {
  Words command;
  /// May be zero in a Slurm allocation, or if `ranks_per_host` is not.
  int ranks = 0;
  /// If absent, the Slurm allocation or else this host.
  std::optional<HostList> hosts;
  /// If `ranks_per_host` is not zero, the job takes `host_count` hosts and gives each that many.
  int host_count = 1;
  int ranks_per_host = 0;
  MpiOptions mpi;
  /// What flags have asked for, as the variables that carry it. They replace inherited ones.
  Environment::Variables settings;
  OutputOptions output;
  /// From a signal of the user's until SIGKILL. Slurm and Kubernetes allow as long.
  std::chrono::milliseconds grace_period = std::chrono::seconds(30);
  /// If not empty, each rank may leave a result, which ends up here in a file named by its number.
  std::filesystem::path results;
  bool bind = true;
  bool verbose = false;
  bool dry_run = false;
};

/// The hosts that the job may use, with their slots. Fills in `job.ranks` if those decide it.
HostList available_hosts(Job& job, const Environment& environment);

/// Places the ranks and supervises them. Throws UsageError if the job cannot start as given,
/// whatever state its hosts are in. A process that has no other thread may call it repeatedly.
Outcome run(Job job, const Environment& environment);

/// Prints a line that a shell can run.
void print_command(const Environment::Variables& variables, const Words& command,
                   std::FILE* stream = stdout);

}  // namespace roundel::launch

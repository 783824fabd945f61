#pragma once

// What mpirun starts is `roundel rank`, which prepares a rank on its host as `roundel run` does for
// its own children.

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/environment.h"
#include "launch/network.h"
#include "os/words.h"

namespace roundel::launch {

enum class Binding : std::uint8_t { kOurs, kNone, kByMpirun };

/// The same for every rank of a job.
struct RemoteRank {
  Words command;
  std::string directory;
  /// The number of ranks on each host.
  std::vector<int> slots;
  Words interfaces;
  Binding binding = Binding::kOurs;
  /// The most threads that every host has room for, or 0 if that is unknown.
  int threads = 0;
  bool verbose = false;
  /// Whether a launcher is listening. If not, the process simply becomes the command.
  bool relay = false;
  bool has_result = false;
  /// The job's, rounded up.
  std::chrono::seconds grace_period{};

  bool operator==(const RemoteRank&) const = default;
};

/// This executable, the subcommand, and arguments that pass through any mpirun or shell unchanged.
Words command_for(const RemoteRank& rank, const std::string& subcommand);
/// The reverse, given the arguments after the subcommand. Throws UsageError.
RemoteRank parse_remote_rank(std::span<const std::string> arguments);

/// Enters the working directory, and returns the program's path. Throws UsageError.
std::string enter_job(const RemoteRank& rank, const Environment& environment);
/// Those of the job's interfaces that this host has. Throws UsageError if the job names only
/// others.
std::vector<Interface> job_interfaces(const RemoteRank& rank);

/// Returns the status to exit with.
int run_remote_rank(const RemoteRank& rank, const Environment& environment);

}  // namespace roundel::launch

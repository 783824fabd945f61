#pragma once

// mpirun hangs on a host that does not answer, and seldom says which one lacks what. So each is
// asked first, through `roundel probe`.

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launch/hosts.h"
#include "launch/local/rendezvous.h"
#include "launch/mpirun/remote_rank.h"

namespace roundel::launch {

struct HostProblem {
  std::string host;
  std::string cause;
  std::string remedy;
  /// Whether the host answered, and lacks something that the job names.
  bool is_bad_usage = false;
};

struct Survey {
  /// If there are any, the rest is not filled in.
  std::vector<HostProblem> problems;
  /// The most threads for a rank that every host has room for.
  int threads = 0;
  /// An IPv4 interface of this host that all others can reach, if one is evident.
  std::optional<Interface> own_interface;
  /// Those in which two hosts have the same address, as they do on Docker's bridge.
  Words unusable_subnets;
  /// A free port of the first host, and its address for the others, if one is evident.
  Rendezvous rendezvous;
  /// By host: a word that is the same only for two names of one host.
  Words identities;
};

/// A command that runs `command` on the host, with this environment's search paths.
Words on_host(const std::string& host, const Words& command, const Environment& environment);

/// Asks all hosts at once whether they can run the job. `mpirun` may be empty.
Survey check_hosts(const std::vector<Host>& hosts, const RemoteRank& rank,
                   const std::string& mpirun, const Environment& environment,
                   std::chrono::milliseconds timeout);

/// The other end: returns this host's answer, or throws UsageError.
std::string answer_probe(std::span<const std::string> arguments, const Environment& environment);

}  // namespace roundel::launch

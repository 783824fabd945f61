#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/environment.h"
#include "launch/hosts.h"
#include "launch/network.h"
#include "os/words.h"

namespace roundel::launch {

enum class MpiFlavour : std::uint8_t { kOpenMpi4, kOpenMpi5, kMpich, kIntelMpi };

inline bool is_open_mpi(MpiFlavour flavour) {
  return flavour == MpiFlavour::kOpenMpi4 || flavour == MpiFlavour::kOpenMpi5;
}

struct Mpirun {
  std::filesystem::path path;
  MpiFlavour flavour;
  /// As in "4.1.4".
  std::string version{};
};

/// The one that ROUNDEL_MPIRUN names, or that is on PATH, or in the Python environment. Throws
/// UsageError if it is of no known kind.
std::optional<Mpirun> find_mpirun(const Environment& environment);

/// From what `mpirun --version` prints.
std::optional<MpiFlavour> recognize_mpirun(std::string_view version);

/// Whether the user has told mpirun how to reach other hosts.
bool chooses_own_ssh(const Words& mpi_arguments, const Environment& environment);

/// Given a list of variables, MPICH 5.0 loses the last one of its environment. This sorts last.
inline constexpr const char* kLastVariable = "~roundel";

struct MpirunRequest {
  std::vector<Host> hosts;
  /// The program that stands in for ssh. If empty, mpirun finds its own way.
  std::string ssh_agent{};
  /// The names of the variables that every rank gets.
  Words forwarded{};
  /// Where the other hosts can reach this one, if known.
  std::optional<Interface> own_interface{};
  /// The interfaces or subnets that mpirun's daemons must use, if any.
  Words interfaces{};
  /// Subnets that lead nowhere, because several hosts have the same address in them.
  Words unusable_subnets{};
  /// The user's, which replace ours on the same subject.
  Words binding_arguments{};
  Words mpi_arguments{};
  Words command{};
};

struct MpirunCommand {
  /// To add to mpirun's environment.
  Environment::Variables variables;
  Words arguments;
};

MpirunCommand mpirun_command(const Mpirun& mpirun, const MpirunRequest& request,
                             const Environment& environment);

}  // namespace roundel::launch

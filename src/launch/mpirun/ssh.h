#pragma once

// mpirun reaches other hosts through `roundel-ssh`, which adds the job's options and becomes ssh.
// The mpiruns' own ways to pass options split them at blanks, and none takes an IPv6 address.

#include <optional>
#include <string>

#include "core/environment.h"
#include "os/words.h"

namespace roundel::launch {

struct SshOptions {
  std::optional<int> port;
  std::string identity_file;
};

/// The path of `roundel-ssh`.
std::string ssh_agent();
/// What it must find in its environment.
Environment::Variables ssh_agent_variables(const SshOptions& options);

/// The name under which mpirun knows the host: its own, or a stand-in for an IPv6 address.
std::string name_for_mpirun(std::string host);

/// The command that `roundel-ssh` becomes, given ssh's arguments.
Words ssh_command(Words arguments, const Environment& environment);

}  // namespace roundel::launch

#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <string>
#include <vector>

#include "core/environment.h"
#include "core/file_descriptor.h"
#include "launch/topology.h"

namespace roundel::launch {

struct Pipe {
  FileDescriptor read;
  FileDescriptor write;
};

/// Both ends close on exec.
Pipe make_pipe();

/// The file that a shell would run for `name`. Throws UsageError if there is none.
std::string find_program(const std::string& name, const Environment& environment);

struct ProcessSpec {
  std::string program;
  /// Starts with the name that the program is given.
  std::vector<std::string> arguments;
  Environment::Variables variables;
  /// If empty, the process may use the CPUs that this one may.
  CpuList cpus;
};

struct StandardStreams {
  int input;
  int output;
  int error;
};

/// Starts children and answers for all that descend from them: it adopts those whose parent dies,
/// so that no daemon escapes. A process has at most one, and no other children.
class ProcessTree {
 public:
  ProcessTree();

  /// The child has default signal handling, the three descriptors and no other, and dies with the
  /// calling thread. It leads a new session: a terminal sends it no signals of its own, and lets it
  /// read without being in the foreground. Throws UsageError if the program cannot be run.
  [[nodiscard]] pid_t spawn(const ProcessSpec& spec, StandardStreams streams) const;

  /// Sends the signal once to every descendant.
  static void signal_all(int signal);

 private:
  rlimit original_file_limit_{};
};

}  // namespace roundel::launch

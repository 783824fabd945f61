#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "core/environment.h"
#include "core/file_descriptor.h"
#include "launch/local/topology.h"

namespace roundel::launch {

struct Pipe {
  FileDescriptor read;
  FileDescriptor write;
};

/// Both ends close on exec.
Pipe make_pipe();

FileDescriptor open_null();

/// Otherwise a descriptor opened later would take the number of a closed stream.
void open_missing_standard_streams();

/// What a shell reports for a wait status: 128 plus the signal, if one ended the process.
int exit_code(int wait_status);

/// 128 random bits, in hexadecimal.
std::string random_token();

std::filesystem::path this_executable();
bool is_program(const std::filesystem::path& path);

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

/// Replaces this process. Throws as `ProcessTree::spawn` does.
[[noreturn]] void become(const ProcessSpec& spec);

/// Which of the descriptors that this process inherited its children get.
enum class Descriptors : std::uint8_t { kStandard, kAll };

struct Redirections {
  int input;
  int output;
  int error;
};

/// Starts children and answers for all that descend from them: it adopts those whose parent dies,
/// so that no daemon escapes. A process has at most one, and no other children.
class ProcessTree {
 public:
  explicit ProcessTree(Descriptors inherited = Descriptors::kStandard);
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  ~ProcessTree();

  /// The child has default signal handling, the three descriptors, and dies with the
  /// calling thread. It leads a new session: a terminal sends it no signals of its own, and lets it
  /// read without being in the foreground. Throws UsageError if the program cannot be run.
  [[nodiscard]] pid_t spawn(const ProcessSpec& spec, Redirections redirections) const;

  /// Sends the signal once to every descendant, but for the children in `spared` and theirs.
  static void signal_all(int signal, const std::vector<pid_t>& spared = {});
  static std::vector<pid_t> children();

 private:
  rlimit original_file_limit_{};
};

}  // namespace roundel::launch

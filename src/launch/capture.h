#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "core/environment.h"
#include "core/file_descriptor.h"
#include "os/words.h"

namespace roundel::launch {

/// A file without a name, which closes on exec.
FileDescriptor make_memory_file();
/// Its first MiB.
std::string contents(const FileDescriptor& file);

struct Captured {
  /// As a shell reports it. Absent if the command was killed for taking too long.
  std::optional<int> status;
  std::string output;
  std::string error;
};

/// Runs short commands side by side, for at most `limit` in all, and returns the start of what each
/// printed. Throws UsageError if a program cannot be run.
std::vector<Captured> capture_all(const std::vector<Words>& commands,
                                  const Environment& environment, std::chrono::milliseconds limit);

Captured capture(const Words& command, const Environment& environment);

}  // namespace roundel::launch

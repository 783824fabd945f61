#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>

#include "roundel/export.h"

namespace roundel {

inline constexpr int kMaxRanksPerHost = 512;

enum class LogLevel : std::uint8_t { kTrace, kDebug, kInfo, kWarning, kError, kFatal };

/// Whether a rank reads a peer's tensor straight from that peer's memory (`process_vm_readv`).
/// Where the system forbids that, data is staged through shared memory whatever this says.
enum class DirectRead : std::uint8_t { kAuto, kNever, kAlways };

/// Where a process stands in its job. The default is rank 0 of 1.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int cross_rank = 0;
  int cross_size = 1;
};

struct ROUNDEL_API Config {
  Placement placement{};
  /// Shared by the ranks of one job and by no other job on the host.
  std::string job_id{};

  /// Shared memory for each rank and process set. All ranks must agree on it.
  std::size_t staging_bytes = std::size_t{1} << 20;
  /// All ranks must agree on it.
  DirectRead direct_read = DirectRead::kAuto;

  /// How long to wait for the other ranks to start.
  std::chrono::milliseconds start_timeout = std::chrono::seconds(120);
  /// How long an operation may wait before a warning names the late ranks. Zero turns that off.
  std::chrono::milliseconds stall_warning = std::chrono::seconds(60);
  LogLevel log_level = LogLevel::kWarning;

  /// Reads the launcher's variables and the ROUNDEL_* and HOROVOD_* settings.
  /// Throws UsageError, naming the variable, if one is malformed.
  static Config from_environment();
};

}  // namespace roundel

#pragma once

// Where a job keeps its commits, and how the launcher and the ranks leave word for each other.
//
// Each host has a *job folder* for as long as the launcher lives. It holds the marks below and,
// unless the user has named a *state folder* that all hosts share, this host's copies of commits.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/file_descriptor.h"

namespace roundel::state {

/// The start of the job folders' paths, which is random and so also names the job.
inline constexpr const char* kJobVariable = "ROUNDEL_ELASTIC_JOB";
inline constexpr const char* kStateFolderVariable = "ROUNDEL_STATE_DIR";
inline constexpr const char* kRestartsVariable = "ROUNDEL_RESTART_COUNT";

/// EX_TEMPFAIL: how ranks exit when they make way for other hosts.
inline constexpr int kHandOverStatus = 75;

enum class Mark : std::uint8_t {
  /// From the launcher: the hosts are to change.
  kResize,
  /// From a rank: its state is stored, and it is leaving for that reason.
  kHandedOver,
  /// From a rank: the stored state cannot be used, which no restart will change.
  kRefused,
};

class JobFolder {
 public:
  /// This host's. Its name includes the host's, since hosts may share their temporary folder.
  explicit JobFolder(const std::string& job);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Whether it is there, and no other user can enter it.
  [[nodiscard]] bool exists() const;
  /// Throws Error.
  void create() const;
  void remove() const;

  /// A mark holds for one run, which is counted in restarts.
  [[nodiscard]] bool has(Mark mark, std::uint64_t run) const;
  void set(Mark mark, std::uint64_t run, bool value = true) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(Mark mark, std::uint64_t run) const;

  std::filesystem::path path_;
};

/// Makes the state folder if need be, and keeps other jobs out of it until the result is closed or
/// this process ends. Throws UsageError.
FileDescriptor claim_state_folder(const std::filesystem::path& folder, std::string_view job);
/// Whether this host sees the claim of `job`. Not for the process that holds it: opening the file
/// again would release the lock.
bool sees_claim(const std::filesystem::path& folder, std::string_view job);

}  // namespace roundel::state

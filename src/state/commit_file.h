#pragma once

// A commit on disk. Numbers are little-endian.
//
//   8 bytes      "RNDLSTAT"
//   u32          the format's version
//   u32          the number of parts
//   u64 each     their sizes
//   ...          their bytes
//   u32          the CRC-32 of all that comes before
//
// Every later format must keep the first two fields and the last, which tell it from damage.

#include <compare>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::state {

/// Also covers what the Python package puts into the parts.
inline constexpr std::uint32_t kCommitFormat = 1;

/// Orders a job's commits. One from a later run is newer whatever its number, since a host that
/// returns may hold commits that the job has gone on without.
struct CommitId {
  std::uint64_t run = 0;
  /// From 1, so that `CommitId{}` stands for none.
  std::uint64_t number = 0;

  auto operator<=>(const CommitId&) const = default;
};

struct CommitName {
  /// Tells apart the states of a job that has several.
  std::uint64_t state = 0;
  CommitId id;

  bool operator==(const CommitName&) const = default;

  /// As in "state0.run2.commit130".
  [[nodiscard]] std::string text() const;
  static std::optional<CommitName> parse(const std::string& text);
};

struct Contents {
  /// The parts, one after the other.
  std::string bytes;
  std::vector<std::uint64_t> sizes;
};

/// The commits in a folder, newest first. One that cannot be listed has none.
std::vector<CommitName> list_commits(const std::filesystem::path& folder);
CommitId newest_commit(const std::filesystem::path& folder);

/// Makes the file appear whole or not at all, for this user alone, and then removes all but one of
/// the state's older commits. If `durable`, it is on the disk before it appears. Throws Error.
void write_commit(const std::filesystem::path& folder, const CommitName& name,
                  std::span<const std::string_view> parts, bool durable);

/// Nothing, if the file is damaged. Throws UsageError if it cannot be read, has a later format, or
/// is another user's: its parts are pickles, which can run code.
std::optional<Contents> read_commit(const std::filesystem::path& file);

/// Where a file is while it is being written.
std::filesystem::path unfinished(const std::filesystem::path& file);
/// Removes what writers left when they were killed.
void remove_unfinished(const std::filesystem::path& folder);

}  // namespace roundel::state

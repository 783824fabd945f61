#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "core/environment.h"
#include "core/file_descriptor.h"
#include "core/process.h"
#include "state/commit_file.h"
#include "state/commit_writer.h"
#include "state/folders.h"

namespace roundel::state {

/// A host's side of a job that stores its commits. The first rank of each host has one.
class StateStore {
 public:
  struct Search {
    /// The newest whole commit that this run may start from, if `id` is not zero.
    CommitId id;
    Contents contents;
    /// New commits count on from here.
    std::uint64_t last_number = 0;
    bool found_damage = false;
  };

  /// Whether the launcher or the user has asked for commits to be stored.
  static bool is_wanted(const Environment& environment);

  /// Without our launcher, the store that `leads` the job claims the state folder. Throws
  /// UsageError if it cannot, or if this host does not share the launcher's.
  StateStore(const Environment& environment, bool leads);
  StateStore(const StateStore&) = delete;
  StateStore& operator=(const StateStore&) = delete;
  ~StateStore();

  /// Empty if this store is not to hold commits: a state folder is the leader's to use, and a host
  /// that the launcher cannot reach has no job folder.
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  /// The `CommitId::run` of new commits.
  [[nodiscard]] std::uint64_t run() const { return run_; }

  /// Names each damaged file that it passes. Throws as `read_commit` does.
  [[nodiscard]] Search search(std::uint64_t state) const;

  /// As CommitWriter's. A failure is told on stderr, once for as long as it lasts.
  void submit(std::shared_ptr<const Commit> commit);
  std::optional<bool> flush(std::chrono::milliseconds patience);

  [[nodiscard]] bool is_asked_to_resize() const;
  /// Any rank may do this.
  static void tell_launcher(Mark mark, const Environment& environment);

 private:
  bool store(const Commit& commit);

  std::optional<JobFolder> job_folder_;
  std::filesystem::path folder_;
  bool is_state_folder_ = false;
  std::uint64_t restarts_ = 0;
  std::uint64_t run_ = 0;
  FileDescriptor claim_;
  bool is_failing_ = false;  // The writer's thread only.
  ForkDetector fork_;
  std::unique_ptr<CommitWriter> writer_;
};

}  // namespace roundel::state

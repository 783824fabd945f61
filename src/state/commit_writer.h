#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "state/commit_file.h"

namespace roundel::state {

struct Commit {
  CommitName name;
  /// The caller keeps the memory valid and unchanged for as long as this object exists.
  std::vector<std::string_view> parts;
};

/// Stores commits from a thread of its own. At most one of each state waits, so a slow disk gets
/// the newest and never holds up the caller.
class CommitWriter {
 public:
  /// Returns whether the commit has been stored.
  using Store = std::function<bool(const Commit&)>;

  explicit CommitWriter(Store store);
  CommitWriter(const CommitWriter&) = delete;
  CommitWriter& operator=(const CommitWriter&) = delete;
  /// Finishes the commits that it has begun, and drops those that wait.
  ~CommitWriter();

  void submit(std::shared_ptr<const Commit> commit);
  /// Whether the last commits were stored; nothing, if that is still open after `patience`.
  std::optional<bool> flush(std::chrono::milliseconds patience);

 private:
  void work();

  Store store_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::shared_ptr<const Commit>> waiting_;
  bool is_writing_ = false;
  bool is_awaited_ = false;
  bool is_ending_ = false;
  bool has_stored_ = true;
  std::thread thread_;
};

}  // namespace roundel::state

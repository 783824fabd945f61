#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "core/log.h"
#include "engine/watch/event.h"
#include "engine/watch/json_array_file.h"
#include "roundel/config.h"

namespace roundel::watch {

/// A Chrome trace, in which each rank is a process, and each name a thread of it. A thread of its
/// own writes it, so that a slow disk delays no heartbeat.
class TraceFile {
 public:
  /// Throws UsageError if the file cannot be written. `config` must outlive it.
  TraceFile(const Config& config, std::string path, bool mark_cycles);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  /// Writes what is queued.
  ~TraceFile();

  /// Queues encoded events. Returns false if too many are queued already.
  bool add(int rank, std::string_view events);
  /// Calls `then` on the writing thread, when it has dealt with all that is queued now.
  void after_writing(std::function<void()> then);

 private:
  struct Batch {
    int rank = 0;
    std::string events{};
    std::function<void()> then{};
  };
  /// Events on one thread of a trace must not overlap, so a name may need several.
  struct Lane {
    int thread;
    std::int64_t busy_until;
  };
  struct Rows {
    std::map<std::string, std::vector<Lane>, std::less<>> by_label;
    int threads = 0;
  };

  void run();
  /// Moves `text_` to the file.
  void write();
  void format(int rank, const Event& event);
  int thread_for(int rank, const Event& event);

  const Config& config_;
  const std::string path_;
  const bool mark_cycles_;
  const std::int64_t start_;
  /// Empty once a write has failed.
  std::optional<JsonArrayFile> file_;
  std::string text_;
  std::map<int, Rows> rows_;
  std::int64_t last_cycle_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> queue_;
  std::size_t queued_bytes_ = 0;
  bool closing_ = false;
  std::thread writer_;
};

}  // namespace roundel::watch

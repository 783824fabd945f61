#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "engine/watch/note_kind.h"
#include "engine/watch/recorder.h"
#include "roundel/config.h"
#include "transport/notes.h"

namespace roundel::watch {

class TraceFile;

/// Brings every rank's events to rank 0, which writes them. A rank records while it has been asked
/// to, by its own program or by rank 0. Any thread may call.
class Timeline {
 public:
  Timeline(const Config& config, NoteCarrier& carrier, Recorder& recorder);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  void start(const std::string& path, bool mark_cycles);
  /// On rank 0, waits briefly for the others' last events, which takes a running watchdog.
  void stop();
  /// Stops, and hands over this rank's last events. Letting go of the result waits for the disk.
  /// The launcher ends all ranks upon a failure, so one that is `failing` first waits briefly until
  /// rank 0 has written what each has recorded.
  [[nodiscard]] std::shared_ptr<TraceFile> finish(bool failing);
  [[nodiscard]] bool running() const { return recorder_.tracing(); }

  // For the watchdog.

  void ship();
  void read(int sender, NoteKind kind, Reader& note);
  /// That rank has left, and will send nothing more.
  void forget(int rank);
  /// This rank has left, and will hear nothing more.
  void cut_off();

 private:
  [[nodiscard]] bool is_writer() const { return config_.placement.rank == 0; }
  /// Returns the file, which is closed without the locks.
  std::unique_ptr<TraceFile> stop_recording();
  // These need mutex_.
  /// Returns whether nothing is left.
  bool ship_events();
  void order_others(bool record);
  void confirm_flushes();
  void warn_of_loss();

  const Config& config_;
  NoteCarrier& carrier_;
  Recorder& recorder_;

  /// Held throughout `start` and `stop`.
  std::mutex switching_;
  std::mutex mutex_;
  std::condition_variable answered_;
  bool wanted_here_ = false;
  bool wanted_by_writer_ = false;
  bool cut_off_ = false;
  bool warned_of_loss_ = false;
  /// Numbers rank 0's orders, so that a late answer is not taken for that to a later one.
  std::uint64_t order_ = 0;
  bool owes_answer_ = false;
  bool flushed_ = false;
  /// The ranks that wait for a flush.
  std::set<int> flushing_;
  std::set<int> unanswered_;
  std::set<int> gone_;
  std::unique_ptr<TraceFile> file_;
};

}  // namespace roundel::watch

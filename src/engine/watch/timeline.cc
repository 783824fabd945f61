#include "engine/watch/timeline.h"

#include <thread>
#include <utility>

#include "engine/watch/remark.h"
#include "engine/watch/trace_file.h"

namespace roundel::watch {
namespace {

using namespace std::chrono_literals;

/// How long the last events may take to reach rank 0.
constexpr auto kPatience = 1s;
/// In place of an order's number: the sender answers all that are to come.
constexpr std::uint64_t kEveryOrder = UINT64_MAX;

std::string answer_to(std::uint64_t order) {
  std::string note = begin_note(NoteKind::kRecorded);
  put_number(note, order);
  return note;
}

}  // namespace

Timeline::Timeline(const Config& config, NoteCarrier& carrier, Recorder& recorder)
    : config_(config), carrier_(carrier), recorder_(recorder) {}

Timeline::~Timeline() = default;

void Timeline::start(const std::string& path, bool mark_cycles) {
  stop();
  const std::scoped_lock switching(switching_);
  auto file = is_writer() ? std::make_unique<TraceFile>(config_, path, mark_cycles) : nullptr;
  const std::scoped_lock lock(mutex_);
  file_.swap(file);
  wanted_here_ = true;
  recorder_.set_tracing(true);
  if (is_writer()) order_others(/*record=*/true);
}

void Timeline::stop() { stop_recording(); }

std::unique_ptr<TraceFile> Timeline::stop_recording() {
  const std::scoped_lock switching(switching_);
  std::unique_lock lock(mutex_);
  if (!std::exchange(wanted_here_, false)) return nullptr;
  recorder_.set_tracing(wanted_by_writer_);
  ship_events();
  if (!is_writer()) return nullptr;
  order_others(/*record=*/false);
  answered_.wait_for(lock, kPatience, [this] { return unanswered_.empty() || cut_off_; });
  return std::move(file_);
}

std::shared_ptr<TraceFile> Timeline::finish(bool failing) {
  const bool was_running = running();
  std::shared_ptr<TraceFile> file = stop_recording();
  if (!was_running || is_writer()) return file;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  const auto retry = [&](const auto& attempt) {
    for (;; std::this_thread::sleep_for(5ms)) {
      const std::scoped_lock lock(mutex_);
      if (cut_off_ || gone_.contains(0) || std::chrono::steady_clock::now() > deadline) return;
      if (attempt()) return;
    }
  };
  retry([this] { return ship_events() && carrier_.post(0, answer_to(kEveryOrder)); });
  if (failing) {
    retry([this] { return carrier_.post(0, begin_note(NoteKind::kFlush)); });
    retry([this] { return flushed_; });
  }
  return file;
}

void Timeline::order_others(bool record) {
  std::string note = begin_note(NoteKind::kRecord);
  put_number(note, ++order_);
  put_number(note, record);
  unanswered_.clear();
  for (int rank = 1; rank < config_.placement.size; ++rank) {
    if (gone_.contains(rank)) continue;
    carrier_.post(rank, note);
    unanswered_.insert(rank);
  }
}

bool Timeline::ship_events() {
  return recorder_.drain([this](const std::string& events) {
    if (is_writer()) return !file_ || file_->add(0, events);
    return cut_off_ || gone_.contains(0) ||
           carrier_.post(0, begin_note(NoteKind::kEvents) + events);
  });
}

void Timeline::ship() {
  const std::scoped_lock lock(mutex_);
  // Rank 0 may stop while this one is still ending their last operations. An answer would close the
  // file on those, so a rank that has a stop of its own to come answers after that.
  const bool can_answer = wanted_by_writer_ || !wanted_here_;
  if (ship_events() && owes_answer_ && can_answer) {
    owes_answer_ = !carrier_.post(0, answer_to(order_));
  }
  if (unanswered_.empty()) confirm_flushes();
  if (recorder_.take_dropped() > 0) warn_of_loss();
}

void Timeline::confirm_flushes() {
  for (const int rank : std::exchange(flushing_, {})) {
    const auto confirm = [&carrier = carrier_, rank] {
      carrier.post(rank, begin_note(NoteKind::kFlushed));
    };
    if (file_) {
      file_->after_writing(confirm);
    } else {
      confirm();
    }
  }
}

void Timeline::warn_of_loss() {
  if (std::exchange(warned_of_loss_, true)) return;
  remark(Log(config_), LogLevel::kWarning,
         "operations end faster than the timeline can be written, so it has gaps");
}

void Timeline::read(int sender, NoteKind kind, Reader& note) {
  const std::scoped_lock lock(mutex_);
  if (kind == NoteKind::kEvents) {
    if (file_ && !file_->add(sender, note.rest())) warn_of_loss();
    return;
  }
  if (kind == NoteKind::kFlush) {
    flushing_.insert(sender);
    // Every order is answered, after the events that were recorded before it.
    if (wanted_here_) order_others(/*record=*/true);
    return;
  }
  if (kind == NoteKind::kFlushed) {
    flushed_ = true;
    return;
  }
  const std::uint64_t order = note.number();
  if (kind == NoteKind::kRecord) {
    order_ = order;
    wanted_by_writer_ = note.number() != 0;
    owes_answer_ = true;
    recorder_.set_tracing(wanted_here_ || wanted_by_writer_);
    return;
  }
  if (order == kEveryOrder) gone_.insert(sender);
  if (order >= order_) unanswered_.erase(sender);
  answered_.notify_one();
}

void Timeline::forget(int rank) {
  const std::scoped_lock lock(mutex_);
  gone_.insert(rank);
  unanswered_.erase(rank);
  answered_.notify_one();
}

void Timeline::cut_off() {
  const std::scoped_lock lock(mutex_);
  ship_events();
  cut_off_ = true;
  answered_.notify_one();
}

}  // namespace roundel::watch

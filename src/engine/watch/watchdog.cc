#include "engine/watch/watchdog.h"

#include <algorithm>
#include <csignal>

#include <fmt/core.h>

#include "core/process.h"
#include "core/ranks.h"
#include "engine/watch/note_kind.h"
#include "engine/watch/remark.h"

namespace roundel::watch {
namespace {

using namespace std::chrono_literals;
using Duration = Watchdog::Clock::duration;

/// A second, or less where a limit is so short that `parts` of them would not fit in it.
Duration fraction_of(std::initializer_list<std::chrono::milliseconds> limits, int parts) {
  Duration interval = 1s;
  for (const Duration limit : limits) {
    if (limit > 0s) interval = std::min(interval, limit / parts);
  }
  return interval;
}

std::string note_of(const Departure& verdict) {
  return begin_note(NoteKind::kVerdict).append(verdict.encode(verdict.reason.size()));
}

}  // namespace

Watchdog::Watchdog(const Config& config, NoteCarrier& carrier, Timeline& timeline,
                   EngineAccess engine)
    : config_(config),
      log_(config),
      carrier_(carrier),
      timeline_(timeline),
      engine_(std::move(engine)),
      neighbours_(neighbours_of(config.placement.rank, config.placement.size)),
      period_(fraction_of({config.stall_warning, config.stall_shutdown}, 8)),
      beat_interval_(fraction_of({config.peer_timeout}, 8)),
      heartbeats_(config.placement.rank, config.placement.size),
      activity_probe_(config.interpreter),
      stall_detector_(config, engine_.members, period_) {}

void Watchdog::start() {
  thread_ = start_background_thread("roundel-dog", [this] { run(); });
}

void Watchdog::stop() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  stop_requested_.notify_one();
  thread_.join();
}

void Watchdog::say_goodbye() {
  if (gone_.exchange(true)) return;
  timeline_.cut_off();
  tell_neighbours({});
}

void Watchdog::tell(int rank, std::string_view note) {
  if (rank != lost_rank_) carrier_.post(rank, note);
}

void Watchdog::tell_neighbours(std::string_view note) {
  for (const int rank : neighbours_) tell(rank, note);
}

void Watchdog::run() {
  const Duration usual = std::clamp<Duration>(std::min(period_, beat_interval_) / 2, 2ms, 100ms);
  std::unique_lock lock(mutex_);
  // Its own clock all but stands still while the job is suspended, which is therefore no delay.
  Clock::time_point now = Clock::now();
  for (Clock::time_point last = now; !stopping_;) {
    lock.unlock();
    const Clock::time_point real = Clock::now();
    const Duration elapsed = std::min(real - std::exchange(last, real), 4 * usual + 100ms);
    now += elapsed;
    try {
      tick(now, elapsed);
    } catch (const std::exception& error) {
      remark(log_, LogLevel::kError, fmt::format("the watchdog skipped a turn: {}", error.what()));
    }
    // What has not been shipped is lost in a crash.
    const Duration pause = timeline_.running() ? std::min<Duration>(usual, 25ms) : usual;
    lock.lock();
    stop_requested_.wait_for(lock, pause, [this] { return stopping_; });
  }
}

void Watchdog::tick(Clock::time_point now, Clock::duration elapsed) {
  const int lowest = heartbeats_.lowest_present();
  for (const Note& note : carrier_.collect()) read(note, now);
  // A new lowest rank has yet to hear from the others.
  if (heartbeats_.lowest_present() != lowest) next_review_ = now + 3 * period_;
  timeline_.ship();
  engine_.look_at_gpus(now);
  if (gone_) return;
  look_for_signal(now);
  beat(now, elapsed);
  if (!verdict_) look_at_engine(now);
  if (!verdict_ && now >= next_review_) {
    next_review_ = now + period_ / 4;
    const StallDetector::Findings findings = stall_detector_.review(now);
    for (const std::string& warning : findings.warnings) remark(log_, LogLevel::kWarning, warning);
    if (findings.verdict) pronounce(*findings.verdict, now);
  }
  if (verdict_) carry_out(*verdict_, now);
}

void Watchdog::carry_out(const Departure& verdict, Clock::time_point now) {
  if (now < carry_out_at_) return engine_.record_unfinished(verdict.reason);
  if (std::exchange(must_report_, false)) engine_.report(verdict);
  engine_.abort(verdict);
}

void Watchdog::read(const Note& note, Clock::time_point now) {
  if (note.bytes.empty()) {
    heartbeats_.left(note.sender);
    stall_detector_.hear(note.sender, {}, now);
    return timeline_.forget(note.sender);
  }
  heartbeats_.heard(note.sender);
  Reader reader(note.bytes);
  switch (const auto kind = reader.number<NoteKind>()) {
    case NoteKind::kBeat:
      return heartbeats_.all_left_below(reader.number<int>());
    case NoteKind::kStatus:
      return stall_detector_.hear(note.sender, read_status(reader), now);
    case NoteKind::kVerdict:
      return accept(Departure::read(reader), now);
    default:
      return timeline_.read(note.sender, kind, reader);
  }
}

void Watchdog::beat(Clock::time_point now, Clock::duration elapsed) {
  if (now >= next_beat_ && now >= hushed_until_) {
    next_beat_ = now + beat_interval_;
    std::string note = begin_note(NoteKind::kBeat);
    put_number(note, heartbeats_.lowest_present());
    for (const int rank : neighbours_) {
      if (!heartbeats_.has_left(rank)) tell(rank, note);
    }
  }
  if (config_.peer_timeout == 0ms || verdict_) return;
  const std::optional<int> silent = heartbeats_.age(elapsed, config_.peer_timeout);
  if (!silent) return;
  const bool near =
      config_.hosts.empty() || config_.hosts[*silent] == config_.hosts[config_.placement.rank];
  pronounce(
      {.culprit = *silent,
       .reason = fmt::format(
           "{} has sent no heartbeat for {} s, the limit set by ROUNDEL_PEER_TIMEOUT: {}",
           name_rank(config_, *silent), std::chrono::duration<double>(config_.peer_timeout).count(),
           near ? "it is frozen" : "it is frozen or dead, or the link to its host is cut"),
       .cause = Departure::Cause::kSilent},
      now);
}

// The signal may have killed other ranks while this one saves, and MPICH can crash in a send to a
// dead one. So this rank keeps quiet for as long as those that live can safely miss it.
void Watchdog::look_for_signal(Clock::time_point now) {
  const int signal = config_.interpreter ? config_.interpreter->unanswered_signal() : 0;
  if (std::exchange(signal_, signal) != 0 || signal == 0) return;
  signal_seen_ = now;
  if (config_.host_names.size() < 2 || now < hushed_until_ + 2 * beat_interval_) return;
  hushed_until_ = now + (config_.peer_timeout > 0ms ? config_.peer_timeout / 2 : 30s);
}

// A framework's runtime returns to the interpreter only when its operation ends, so that has to
// fail. One that began after the signal is spared: the handler may just have run, and let the
// script go on to a step that waits for a rank which is saving.
void Watchdog::make_way_for_signal(const Snapshot& snapshot, Clock::time_point now) {
  if (signal_ == 0 || snapshot.uninterruptible.empty()) return;
  if (snapshot.uninterruptible_since >= signal_seen_ || now < signal_seen_ + 1s) return;
  // The other ranks hear of it when they need this one, and may well be saving meanwhile.
  verdict_ = {
      .culprit = config_.placement.rank,
      .reason = fmt::format("{} gave up waiting for {}, in order to handle {}",
                            name_rank(config_, config_.placement.rank), snapshot.uninterruptible,
                            signal_ == SIGINT ? "SIGINT" : "SIGTERM")};
}

void Watchdog::look_at_engine(Clock::time_point now) {
  activity_probe_.hear_interpreter();
  std::optional<Snapshot> snapshot = engine_.snapshot(now);
  if (!snapshot) return;
  make_way_for_signal(*snapshot, now);
  if (config_.stall_warning == 0ms && config_.stall_shutdown == 0ms) return;
  const bool late = std::ranges::any_of(
      snapshot->backlogs, [this](const Backlog& each) { return each.waited >= 2 * period_; });
  if (late && now >= next_status_) {
    next_status_ = now + period_;
    send_status(activity_probe_.examine(std::move(*snapshot), now), now);
    was_late_ = true;
  } else if (!late && std::exchange(was_late_, false)) {
    activity_probe_.reset();
    send_status({}, now);
  }
}

void Watchdog::send_status(Status status, Clock::time_point now) {
  const int lowest = heartbeats_.lowest_present();
  if (lowest == config_.placement.rank) return stall_detector_.hear(lowest, std::move(status), now);
  if (now < hushed_until_) return;
  const auto encode = [&] {
    std::string note = begin_note(NoteKind::kStatus);
    put_status(note, status);
    return note;
  };
  std::string note = encode();
  if (note.size() > kMaxNoteBytes) {
    // Thousands of operations. What is left is enough for a warning, but proves no deadlock.
    status.activity = Activity::kRunning;
    std::erase_if(status.backlogs, [](const Backlog& each) { return each.keys.empty(); });
    status.backlogs.resize(std::min<std::size_t>(status.backlogs.size(), 16));
    for (Backlog& backlog : status.backlogs) backlog.keys = {backlog.oldest_key};
    note = encode();
  }
  tell(lowest, note);
}

void Watchdog::pronounce(const Departure& verdict, Clock::time_point now) {
  remark(log_, LogLevel::kError, verdict.reason);
  accept(verdict, now);
  // Nobody sends the culprit a farewell, and its neighbours may leave before they pass this on.
  if (verdict.culprit != config_.placement.rank &&
      !std::ranges::binary_search(neighbours_, verdict.culprit)) {
    tell(verdict.culprit, note_of(verdict));
  }
}

void Watchdog::accept(const Departure& verdict, Clock::time_point now) {
  if (verdict_ || gone_) return;
  verdict_ = verdict;
  tell_neighbours(note_of(verdict));
  must_report_ = true;
  // The operations that are stuck are what a trace is opened for, so they get time to reach rank 0.
  if (timeline_.running()) carry_out_at_ = now + 750ms;
}

}  // namespace roundel::watch

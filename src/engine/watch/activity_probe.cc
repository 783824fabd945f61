#include "engine/watch/activity_probe.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include <fmt/core.h>

#include "core/log.h"
#include "core/process.h"

namespace roundel::watch {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxTextBytes = 200;

std::vector<std::uint64_t> fingerprint_of(const Snapshot& snapshot) {
  std::vector<std::uint64_t> numbers(snapshot.waiters.begin(), snapshot.waiters.end());
  for (const Backlog& backlog : snapshot.backlogs) {
    numbers.insert(numbers.end(), {backlog.matches, backlog.keys.size()});
  }
  return numbers;
}

}  // namespace

void ActivityProbe::hear_interpreter() {
  if (!question_.valid() || question_.wait_for(0s) != std::future_status::ready) return;
  try {
    Interpreter::Inspection inspection = question_.get();
    if (question_is_current_) answer_ = std::move(inspection);
  } catch (const std::exception&) {
    answer_.reset();  // It is asked again.
  }
}

void ActivityProbe::ask_interpreter(std::vector<int> waiters) {
  if (question_.valid()) return;
  const auto task = std::make_shared<std::packaged_task<Interpreter::Inspection()>>(
      [interpreter = interpreter_, waiters = std::move(waiters)] {
        return interpreter->inspect(waiters);
      });
  question_ = task->get_future();
  question_is_current_ = true;
  // It may wait for the interpreter's lock for ever, which must hold up neither beats nor shutdown.
  start_background_thread("roundel-inspect", [task] { (*task)(); }).detach();
}

void ActivityProbe::reset() {
  fingerprint_.clear();
  question_is_current_ = false;
  answer_.reset();
}

bool ActivityProbe::is_busy(Clock::time_point now) {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  const auto total = std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  const auto used = total - std::exchange(processor_time_, total);
  // A thread that waits across hosts polls MPI, which takes a few per cent of a core.
  return used * 5 > now - std::exchange(examined_at_, now);
}

Status ActivityProbe::examine(Snapshot snapshot, Clock::time_point now) {
  const bool busy = is_busy(now);
  std::vector<std::uint64_t> fingerprint = fingerprint_of(snapshot);
  const bool changed = fingerprint != fingerprint_;
  if (changed) reset();
  fingerprint_ = std::move(fingerprint);

  Status status{.backlogs = std::move(snapshot.backlogs)};
  const bool waits = (!snapshot.waiters.empty() || snapshot.in_graph) &&
                     std::ranges::none_of(status.backlogs, &Backlog::under_way);
  if (waits && interpreter_) ask_interpreter(std::move(snapshot.waiters));
  if (changed || !waits || (interpreter_ && !answer_)) return status;

  if (answer_) status.place = printable(answer_->place.substr(0, kMaxTextBytes));
  if (snapshot.in_graph) {
    status.hope = "a running graph";
  } else if (snapshot.times_out) {
    status.hope = "the code that follows a group's timeout";
  } else if (!answer_) {
    status.hope = "another thread";
  } else if (!answer_->other_threads.empty()) {
    status.hope =
        fmt::format("the thread {}", quote(answer_->other_threads[0].substr(0, kMaxTextBytes)));
  }
  if (!status.hope.empty()) {
    status.activity = busy ? Activity::kRunning : Activity::kIdle;
  } else if (busy) {
    // Perhaps a graph that was started in the background and has not reached a collective yet.
    status.activity = Activity::kIdle;
    status.hope = "a native thread that is computing";
  } else {
    status.activity = Activity::kStuck;
  }
  return status;
}

}  // namespace roundel::watch

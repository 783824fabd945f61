#include "recommender/run/trace.h"

#include <string>
#include <utility>

#include <fmt/core.h>

namespace roundel::recommender {

void Trace::enable(const std::filesystem::path& file, int rank, std::size_t first_step) {
  make_directories(file.parent_path());
  file_.emplace(file);
  rank_ = rank;
  first_step_ = first_step;
  spans_.reserve(kSteps * 16);
}

void Trace::begin_step(std::size_t step) {
  recording_ = file_ && step >= first_step_;
  step_ = step;
  if (recording_) step_began_ = phase_began_ = Clock::now();
}

void Trace::mark(const char* name) {
  if (!recording_) return;
  const Clock::time_point now = Clock::now();
  spans_.push_back({name, step_, std::exchange(phase_began_, now), now});
}

void Trace::end_step() {
  if (!std::exchange(recording_, false)) return;
  spans_.push_back({"step", step_, step_began_, Clock::now()});
  if (++steps_recorded_ == kSteps) finish();
}

bool Trace::finish() {
  if (!file_) return true;
  if (spans_.empty()) return false;
  using Microseconds = std::chrono::duration<double, std::micro>;
  std::string text = R"({"traceEvents": [)";
  for (const Span& span : spans_) {
    text += fmt::format(
        R"({}{{"name": "{}", "ph": "X", "pid": {}, "tid": 0, "ts": {:.3f}, "dur": {:.3f}, )"
        R"("args": {{"step": {}}}}})",
        &span == spans_.data() ? "\n" : ",\n", span.name, rank_,
        Microseconds(span.begin - spans_.front().begin).count(),
        Microseconds(span.end - span.begin).count(), span.step);
  }
  file_->write(text + "\n]}\n");
  file_->commit();
  file_.reset();
  return true;
}

}  // namespace roundel::recommender

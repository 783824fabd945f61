#include "engine/watch/recorder.h"

#include <algorithm>

#include "engine/watch/event.h"
#include "transport/notes.h"

namespace roundel::watch {
namespace {

/// Leaves room in a note for the event that passes this size.
constexpr std::size_t kChunkBytes = kMaxNoteBytes - 2048;
constexpr std::size_t kMostChunks = 512;

}  // namespace

void Recorder::begin_wait() {
  const std::scoped_lock lock(mutex_);
  if (waits_++ == 0) blocked_since_ = Clock::now();
}

void Recorder::end_wait() {
  const std::scoped_lock lock(mutex_);
  if (--waits_ == 0) blocked_ += Clock::now() - blocked_since_;
}

void Recorder::begin(Operation& operation, int set) {
  const Request& request = operation.request;
  // No thread waits for a graph's asynchronous node, although the graph does.
  operation.timing = {.set = set,
                      .submitted = Clock::now(),
                      .holds_graph = request.from_graph && request.on_done,
                      .collective = request.collective};
  if (summarising_ && operation.timing->holds_graph) begin_wait();
}

void Recorder::cancel(const Operation& operation) {
  if (summarising_ && operation.timing && operation.timing->holds_graph) end_wait();
}

void Recorder::end(const Operation& operation, std::string_view error) {
  if (!operation.timing) return;
  const Clock::time_point now = Clock::now();
  const Clock::time_point agreed = operation.timing->agreed.value_or(now);
  {
    const std::scoped_lock lock(mutex_);
    if (waits_ > 0) {
      const Clock::time_point from = std::max({agreed, blocked_since_, transfers_counted_until_});
      transferring_ += std::max(now, from) - from;
      transfers_counted_until_ = std::max(now, from);
    }
  }
  if (tracing()) trace(operation, error, agreed, now);
  cancel(operation);
}

void Recorder::trace(const Operation& operation, std::string_view error, Clock::time_point agreed,
                     Clock::time_point now) {
  if (!operation.timing) return;
  const Request& request = (operation.shadowed ? *operation.shadowed : operation).request;
  const auto wall = [this](Clock::time_point time) {
    return (time.time_since_epoch() + to_wall_time_).count();
  };
  const Collective collective = operation.timing->collective;
  Event event{.collective = collective,
              .adasum = request.op == ReduceOp::kAdasum,
              .set = operation.timing->set,
              .name = is_send_or_receive(collective) ? std::string_view() : request.name,
              .submitted = wall(operation.timing->submitted),
              .agreed = wall(agreed),
              .ended = wall(now),
              .tensors = request.operands.size(),
              .error = error};
  for (const Operand& operand : request.operands) {
    event.bytes += element_count(operand.shape) * size_of(operand.dtype);
  }
  if (event.tensors > 0) {
    event.dtype = request.operands[0].dtype;
    event.shape = request.operands[0].shape;
  }

  const std::scoped_lock lock(mutex_);
  if (chunks_.empty() || chunks_.back().size() >= kChunkBytes) {
    if (chunks_.size() >= kMostChunks) {
      ++dropped_;
      return;
    }
    chunks_.emplace_back();
  }
  put_event(chunks_.back(), event);
}

bool Recorder::drain(const std::function<bool(const std::string& events)>& take) {
  std::unique_lock lock(mutex_);
  std::deque<std::string> chunks = std::exchange(chunks_, {});
  lock.unlock();
  while (!chunks.empty() && take(chunks.front())) chunks.pop_front();
  if (chunks.empty()) return true;
  lock.lock();
  std::ranges::move(chunks_, std::back_inserter(chunks));
  chunks_ = std::move(chunks);
  return false;
}

Report Recorder::summary() {
  const std::scoped_lock lock(mutex_);
  const auto seconds = [](Clock::duration time) {
    return std::chrono::duration<double>(time).count();
  };
  const Clock::time_point now = Clock::now();
  const Clock::duration blocked = waits_ > 0 ? blocked_ + (now - blocked_since_) : blocked_;
  return {.kind = Report::Kind::kSummary,
          .computing = seconds(now - start_ - blocked),
          .waiting = seconds(blocked - transferring_),
          .transferring = seconds(transferring_)};
}

}  // namespace roundel::watch

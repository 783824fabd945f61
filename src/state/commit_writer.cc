#include "state/commit_writer.h"

#include <ctime>
#include <utility>

#include "core/process.h"

namespace roundel::state {
namespace {

/// The thread shares its rank's cores, and the job goes at the pace of its slowest rank. So it
/// rests this many times as long as it has computed.
constexpr int kRestFactor = 9;

std::chrono::nanoseconds thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

CommitWriter::CommitWriter(Store store)
    : store_(std::move(store)),
      thread_(start_background_thread("roundel-commits", [this] { work(); })) {}

CommitWriter::~CommitWriter() {
  {
    const std::scoped_lock lock(mutex_);
    is_ending_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void CommitWriter::submit(std::shared_ptr<const Commit> commit) {
  const std::scoped_lock lock(mutex_);
  if (waiting_.empty()) changed_.notify_all();
  std::erase_if(waiting_, [&](const auto& each) { return each->name.state == commit->name.state; });
  waiting_.push_back(std::move(commit));
}

std::optional<bool> CommitWriter::flush(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  is_awaited_ = true;
  changed_.notify_all();
  const bool is_idle =
      changed_.wait_for(lock, patience, [&] { return waiting_.empty() && !is_writing_; });
  is_awaited_ = false;
  return is_idle ? std::optional(has_stored_) : std::nullopt;
}

void CommitWriter::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !waiting_.empty() || is_ending_; });
    if (is_ending_) return;
    auto commits = std::exchange(waiting_, {});
    is_writing_ = true;
    lock.unlock();
    const auto began = thread_time();
    bool stored = true;
    for (const auto& commit : commits) stored = store_(*commit) && stored;
    commits.clear();
    const auto rest = kRestFactor * (thread_time() - began);
    lock.lock();
    is_writing_ = false;
    has_stored_ = stored;
    changed_.notify_all();
    changed_.wait_for(lock, rest, [&] { return is_ending_ || (is_awaited_ && !waiting_.empty()); });
  }
}

}  // namespace roundel::state

#include "launch/elastic/commit_writer.h"

#include <ctime>
#include <utility>

#include "core/process.h"

namespace roundel::launch::elastic {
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
  if (!std::exchange(waiting_, std::move(commit))) changed_.notify_all();
}

std::optional<bool> CommitWriter::flush(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  is_awaited_ = true;
  changed_.notify_all();
  const bool is_idle = changed_.wait_for(lock, patience, [&] { return !waiting_ && !is_writing_; });
  is_awaited_ = false;
  return is_idle ? std::optional(has_stored_) : std::nullopt;
}

void CommitWriter::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return waiting_ || is_ending_; });
    if (is_ending_) return;
    std::shared_ptr<const Commit> commit = std::exchange(waiting_, nullptr);
    is_writing_ = true;
    lock.unlock();
    const auto began = thread_time();
    const bool stored = store_(*commit);
    commit.reset();
    const auto rest = kRestFactor * (thread_time() - began);
    lock.lock();
    is_writing_ = false;
    has_stored_ = stored;
    changed_.notify_all();
    changed_.wait_for(lock, rest, [&] { return is_ending_ || (is_awaited_ && waiting_); });
  }
}

}  // namespace roundel::launch::elastic

#include "data/prefetcher.h"

#include <utility>

#include "core/process.h"

namespace roundel::data {

Prefetcher::Prefetcher(BatchReader reader)
    : reader_(std::move(reader)),
      thread_(start_background_thread("roundel-read", [this] { read_ahead(); })) {}

Prefetcher::~Prefetcher() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

const Batch& Prefetcher::get(std::size_t index) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !reading_; });
  const std::exception_ptr error = std::exchange(error_, nullptr);
  Batch& batch = batches_[ahead_];
  if (std::exchange(expected_, std::nullopt) != index) {
    reader_.read(index, batch);
  } else if (error) {
    std::rethrow_exception(error);
  }
  ahead_ = 1 - ahead_;
  expected_ = (index + 1) % batches();
  reading_ = true;
  lock.unlock();
  changed_.notify_all();
  return batch;
}

void Prefetcher::read_ahead() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return reading_ || stopping_; });
    if (stopping_) return;
    lock.unlock();
    try {
      reader_.read(expected_.value_or(0), batches_[ahead_]);
    } catch (...) {
      error_ = std::current_exception();
    }
    lock.lock();
    reading_ = false;
    changed_.notify_all();
  }
}

}  // namespace roundel::data

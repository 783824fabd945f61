#include "engine/alarm.h"

#include <chrono>
#include <utility>

#include "core/process.h"

namespace roundel {

Alarm::Alarm(std::function<void()> wake)
    : wake_(std::move(wake)),
      thread_(start_background_thread("roundel-alarm", [this] { run(); })) {}

Alarm::~Alarm() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Alarm::set() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(is_set_, true)) changed_.notify_one();
}

void Alarm::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return is_set_ || stopping_; });
    if (changed_.wait_for(lock, std::chrono::microseconds(50), [this] { return stopping_; }))
      return;
    is_set_ = false;
    lock.unlock();
    wake_();
    lock.lock();
  }
}

}  // namespace roundel

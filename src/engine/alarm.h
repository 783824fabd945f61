#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace roundel {

/// Wakes the engine while it waits for a GPU or a communicator, neither of which can wake it.
class Alarm {
 public:
  explicit Alarm(std::function<void()> wake);
  Alarm(const Alarm&) = delete;
  Alarm& operator=(const Alarm&) = delete;
  ~Alarm();

  /// Makes it ring once, within about 100 microseconds.
  void set();

 private:
  void run();

  std::function<void()> wake_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_set_ = false;    // Guarded by mutex_.
  bool stopping_ = false;  // Guarded by mutex_.
  std::thread thread_;
};

}  // namespace roundel

#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <string>

namespace gpu_double {

inline constexpr int kGpus = 8;

inline std::atomic<int> allocations = 0;

/// Never destroyed, so that using one late is no crash in the double. Its thread comes and goes.
class Stream {
 public:
  explicit Stream(int gpu) : device(gpu) {}

  /// Runs `work` in order, after a delay in which a thread that does not wait can get ahead.
  void queue(std::function<void()> work, int delay_microseconds = 300);
  /// The same for what takes a place in the driver's queue. When that is full the driver blocks,
  /// perhaps for ever, and this aborts.
  void queue_command(std::function<void()> work, int delay_microseconds);
  /// Becomes ready when all that is queued now has run.
  std::shared_future<void> mark();

  const int device;
  std::atomic<bool> frozen = false;
  std::atomic<bool> capturing = false;

 private:
  void run();

  std::mutex mutex_;
  std::deque<std::function<void()>> work_;
  bool running_ = false;
  std::atomic<int> commands_ = 0;
};

/// The value of one of this process's variables, or else `fallback`.
std::string variable(const char* name, const std::string& fallback);
/// Processes with the same number have the same GPUs.
int machine();

Stream* new_stream(int device);
/// Returns when all that the GPU's streams hold now has run.
void drain(int device);
/// The GPU of this thread's context, or -1.
int current_device();
/// Null stands for the current GPU's default stream. Aborts unless the stream is that GPU's.
Stream& stream_of(void* handle);

/// Whether it is the start of some pinned host memory.
bool is_pinned(const void* host);
/// Aborts unless it is a GPU's address.
std::byte* on_host(const void* address);
void* on_gpu(const void* host);
[[noreturn]] void misuse(const char* what);

}  // namespace gpu_double

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "core/arithmetic.h"

namespace roundel::embedding {

/// Runs numbered tasks on the caller's thread and `threads - 1` others, which inherit its CPUs and
/// its floating-point mode. One thread at a time may call it.
class ThreadPool {
 public:
  explicit ThreadPool(std::size_t threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  [[nodiscard]] std::size_t threads() const { return workers_.size() + 1; }

  /// Calls `body(task, thread)` for each task, starting them in order, and allocates nothing. Once
  /// all have ended, it throws what any of them threw.
  template <typename Body>
  void run(std::size_t tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* erased, std::size_t task, std::size_t thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, std::size_t task, std::size_t thread);

  void dispatch(std::size_t tasks, const void* body, Call call);
  void serve(std::size_t thread);
  void drain(std::size_t thread);
  void stop();

  // Written before `unclaimed_` is raised, and read only by a thread that has claimed a task.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::size_t tasks_ = 0;

  // The caller waits for tasks, not for threads, so one that the system has put aside delays
  // nobody.
  alignas(kCacheLine) std::atomic<std::int64_t> unclaimed_ = 0;
  std::atomic<std::uint32_t> unfinished_ = 0;
  alignas(kCacheLine) std::atomic<std::uint32_t> round_ = 0;
  std::atomic<bool> stopping_ = false;

  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> workers_;
};

}  // namespace roundel::embedding

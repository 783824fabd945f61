#include "embedding/thread_pool.h"

#include <chrono>
#include <utility>

#include "core/process.h"

namespace roundel::embedding {
namespace {

/// Longer than the gaps between the phases of a training step. Waking a sleeper costs about as
/// much.
constexpr std::chrono::microseconds kPatience{300};

/// Yields while it polls, so that a thread that reads data can have the core.
void wait_for_change(const std::atomic<std::uint32_t>& value, std::uint32_t old) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (value == old && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  value.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(std::size_t threads) {
  workers_.reserve(threads);
  try {
    for (std::size_t thread = 1; thread < threads; ++thread) {
      workers_.push_back(
          start_background_thread("roundel-worker", [this, thread] { serve(thread); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(std::size_t tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  tasks_ = tasks;
  unfinished_ = static_cast<std::uint32_t>(tasks);
  unclaimed_ = static_cast<std::int64_t>(tasks);
  if (tasks > 1 && !workers_.empty()) {
    ++round_;
    round_.notify_all();
  }
  drain(0);
  while (const std::uint32_t left = unfinished_) wait_for_change(unfinished_, left);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::serve(std::size_t thread) {
  for (std::uint32_t seen = round_; !stopping_; seen = round_) {
    drain(thread);
    wait_for_change(round_, seen);
  }
}

void ThreadPool::drain(std::size_t thread) {
  for (std::int64_t left = unclaimed_--; left > 0; left = unclaimed_--) {
    try {
      call_(body_, tasks_ - static_cast<std::size_t>(left), thread);
    } catch (...) {
      const std::scoped_lock lock(error_mutex_);
      error_ = std::current_exception();
    }
    if (--unfinished_ == 0) unfinished_.notify_one();
  }
}

}  // namespace roundel::embedding

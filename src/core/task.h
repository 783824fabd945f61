#pragma once

// Collectives are written as straight-line coroutines that suspend whenever they need a peer. One
// thread can then poll the operations of many process sets in turn, and can leave any of them
// half-done for another thread to continue.

#include <coroutine>
#include <exception>
#include <utility>

namespace roundel {

/// A coroutine that runs only inside `poll`. Destroying it abandons it where it stands.
class [[nodiscard]] Task {
 public:
  // NOLINTBEGIN(readability-convert-member-functions-to-static): the language calls these.
  struct promise_type {
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { error = std::current_exception(); }

    template <typename Awaiter>
    void block_on(Awaiter& blocker) {
      awaiter = &blocker;
      is_ready = [](void* erased) { return static_cast<Awaiter*>(erased)->await_ready(); };
    }

    bool (*is_ready)(void*) = nullptr;
    void* awaiter = nullptr;
    std::exception_ptr error;
  };
  // NOLINTEND(readability-convert-member-functions-to-static)
  using Handle = std::coroutine_handle<promise_type>;

  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  explicit operator bool() const { return static_cast<bool>(handle_); }

  /// Runs until the next suspension, if it can. Returns true at the end; rethrows what was thrown.
  /// Either outcome is repeated by later calls.
  bool poll() {
    promise_type& promise = handle_.promise();
    if (!handle_.done()) {
      if (promise.is_ready != nullptr && !promise.is_ready(promise.awaiter)) return false;
      handle_.resume();
    }
    if (promise.error) std::rethrow_exception(promise.error);
    return handle_.done();
  }

  bool await_ready() { return poll(); }
  void await_suspend(Handle parent) { parent.promise().block_on(*this); }
  void await_resume() {}

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

/// `co_await Until(condition)` suspends until the condition holds. If the condition throws, the
/// exception leaves through `poll`, and the coroutines in between cannot catch it.
template <typename Condition>
class [[nodiscard]] Until {
 public:
  explicit Until(Condition condition) : condition_(std::move(condition)) {}

  bool await_ready() { return condition_(); }
  void await_suspend(Task::Handle parent) { parent.promise().block_on(*this); }
  void await_resume() {}

 private:
  Condition condition_;
};

/// `co_await next_poll()` returns to the poller once.
inline auto next_poll() {
  return Until([asked = false]() mutable { return std::exchange(asked, true); });
}

}  // namespace roundel

#include "data/prepare/job.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <fmt/core.h>

#include "core/threads.h"

namespace roundel::data {

void parallel_for(std::size_t threads, std::size_t count,
                  const std::function<void(std::size_t, std::size_t)>& task) {
  std::atomic<std::size_t> next = 0;
  std::mutex start;
  std::vector<std::exception_ptr> errors(count);
  const auto work = [&](std::size_t worker) {
    for (std::size_t index = next++; index < count; index = next++) {
      try {
        task(index, worker);
      } catch (...) {
        errors[index] = std::current_exception();
        next = count;
      }
    }
  };
  const std::size_t wanted = std::min(threads, count);
  std::vector<std::thread> helpers;
  helpers.reserve(wanted);
  std::string failure;
  // No task begins until all threads have started, so that a lack of room for them shows as that.
  std::unique_lock starting(start);
  try {
    for (std::size_t worker = 1; worker < wanted; ++worker) {
      helpers.push_back(start_thread("roundel-data", [&, worker] {
        {
          const std::scoped_lock started(start);
        }
        work(worker);
      }));
    }
  } catch (const ThreadStartError& error) {
    failure = error.what();
    next = count;
  }
  starting.unlock();
  work(0);
  for (std::thread& helper : helpers) helper.join();
  if (!failure.empty()) {
    throw ThreadStartError(fmt::format("{}; only {} of {} threads started, so lower --threads",
                                       failure, helpers.size() + 1, wanted));
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace roundel::data

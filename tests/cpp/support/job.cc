#include "support/job.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include <fmt/core.h>

#include "engine/engine.h"
#include "transport/shm/shm_transport.h"

namespace roundel::test {

Config config_for(int rank, int size, const std::string& job_id) {
  return {.placement = {rank, size, rank, size},
          .job_id = job_id,
          .start_timeout = std::chrono::seconds(60)};
}

std::string unique_job_id() {
  static std::atomic<int> count = 0;
  return fmt::format("test-{}-{}", getpid(), ++count);
}

void run_threads(int size, const std::function<void(int rank)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&body, rank] {
      SCOPED_TRACE(fmt::format("on rank {}", rank));
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

void run_job(int size, const std::function<void(Runtime& runtime, int rank)>& body,
             const JobOptions& options) {
  const std::string job_id = unique_job_id();
  std::promise<std::shared_ptr<shm::SharedFile>> created;
  const std::shared_future memory = created.get_future().share();
  run_threads(size, [&](int rank) {
    Config config = config_for(rank, size, job_id);
    config.staging_bytes = options.staging_bytes;
    config.direct_read = options.direct_read;
    config.log_level = options.log_level;
    config.stall_warning = options.stall_warning;
    shm::Meeting meeting = shm::meet(config);
    if (rank == 0) created.set_value(meeting.memory);
    meeting.memory = memory.get();
    Runtime runtime(
        std::make_shared<Engine>(config, shm::make_transport(config, std::move(meeting))));
    body(runtime, rank);
  });
}

int sum_over(const Group& group, int value, const std::string& name) {
  std::array values{value};
  group.allreduce({view(values)}, {.name = name, .op = ReduceOp::kSum});
  return values[0];
}

}  // namespace roundel::test

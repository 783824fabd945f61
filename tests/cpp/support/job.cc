#include "support/job.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include <fmt/core.h>

#include "engine/engine.h"
#include "support/memory_network.h"
#include "transport/cluster/cluster_transport.h"
#include "transport/connect.h"
#include "transport/shm/shm_transport.h"

// An exception is freed by the last thread to let go of it. libstdc++ counts those in code that
// ThreadSanitizer does not see, so it would take that for a race with an earlier reader.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the sanitizer's name.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:std::__exception_ptr::exception_ptr::_M_release\n";
}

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

std::vector<int> hosts_for(Layout layout, int size) {
  std::vector<int> hosts(size);
  for (int rank = 0; rank < size; ++rank) {
    const int last = rank > 0 && rank == size - 1 ? 1 : 0;
    hosts[rank] =
        std::array{0, rank, rank / 2, last, rank % 2}.at(static_cast<std::size_t>(layout));
  }
  return hosts;
}

std::string InEveryLayout::name(const testing::TestParamInfo<Layout>& info) {
  return std::array{"OneHost", "HostEach", "Pairs", "AllButOne", "RoundRobin"}.at(
      static_cast<std::size_t>(info.param));
}

void run_job(int size, const std::function<void(Runtime& runtime, int rank)>& body,
             const JobOptions& options) {
  const std::string job_id = unique_job_id();
  const std::vector<int> hosts =
      options.hosts.empty() ? hosts_for(InEveryLayout::current_layout, size) : options.hosts;
  const auto switchboard =
      options.switchboard ? options.switchboard : std::make_shared<Switchboard>(size);
  using Memory = std::shared_ptr<shm::SharedFile>;
  std::vector<std::promise<Memory>> created(std::ranges::max(hosts) + 1);
  std::vector<std::shared_future<Memory>> memory;
  memory.reserve(created.size());
  for (std::promise<Memory>& promise : created) memory.push_back(promise.get_future().share());
  run_threads(size, [&](int rank) {
    Config config = config_for(rank, size, fmt::format("{}-{}", job_id, hosts[rank]));
    config.hosts = hosts;
    config.placement = place(hosts, rank);
    config.staging_bytes = options.staging_bytes;
    config.direct_read = options.direct_read;
    config.log_level = options.log_level;
    if (options.configure) options.configure(config);
    shm::Meeting meeting = shm::meet(config);
    if (config.placement.local_rank == 0) created[hosts[rank]].set_value(meeting.memory);
    meeting.memory = memory[hosts[rank]].get();
    std::unique_ptr<Transport> transport = shm::make_transport(config, std::move(meeting));
    if (created.size() > 1) {
      transport = cluster::make_transport(config, std::move(transport), plug_in(switchboard, rank),
                                          options.eager_bytes_across_hosts);
    }
    Runtime runtime(std::make_shared<Engine>(config, std::move(transport)));
    body(runtime, rank);
  });
}

int sum_over(const Group& group, int value, const std::string& name) {
  std::array values{value};
  group.allreduce({view(values)}, {.name = name, .op = ReduceOp::kSum});
  return values[0];
}

}  // namespace roundel::test

#include "launch/supervisor.h"

#include <unistd.h>

#include <map>
#include <tuple>

#include <fmt/core.h>

#include "launch/job_watcher.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

class Supervisor final : JobWatcher {
 public:
  Supervisor(const SignalQueue& signals, const Supervision& options, int ranks)
      : JobWatcher(signals, options, ranks) {}

  Outcome run(const std::vector<ProcessSpec>& ranks) {
    start(ranks);
    wait_until({}, [&] { return running_.empty() || has_failed(); });
    settle([&] { return !has_descendants(); });
    if (has_descendants()) {
      if (!has_failed()) say("roundel: stopping processes that the ranks left running");
      stop_descendants(interrupt() != 0 ? interrupt() : SIGTERM, grace_period());
    }
    return report();
  }

 private:
  void start(const std::vector<ProcessSpec>& ranks) {
    const FileDescriptor nothing = open_null();
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      const FileDescriptor out = output().connect(rank, Stream::kStdout);
      const FileDescriptor error = output().connect(rank, Stream::kStderr);
      const int input = rank == 0 ? STDIN_FILENO : nothing.get();
      running_.emplace(tree().spawn(ranks[rank], {input, out.get(), error.get()}), rank);
    }
  }

  void on_exit(pid_t id, int wait_status) override {
    if (const auto rank = running_.extract(id)) record_exit(rank.mapped(), wait_status);
  }

  std::map<pid_t, int> running_;
};

}  // namespace

Outcome supervise(const std::vector<ProcessSpec>& ranks, const Supervision& options) {
  return watch_guarded([&](const SignalQueue& signals) {
    return Supervisor(signals, options, static_cast<int>(ranks.size())).run(ranks);
  });
}

ExitStatus report_error(const std::exception& error) {
  std::ignore = write_all(STDERR_FILENO, fmt::format("roundel: {}\n", error.what()));
  return dynamic_cast<const UsageError*>(&error) != nullptr ? kBadUsage : kFailure;
}

}  // namespace roundel::launch

#include "launch/supervisor.h"

#include <unistd.h>

#include <map>
#include <tuple>

#include <fmt/core.h>

#include "core/ranks.h"
#include "launch/report/job_watcher.h"
#include "launch/report/report_socket.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

class Supervisor final : JobWatcher {
 public:
  Supervisor(const SignalQueue& signals, const Supervision& options, int ranks)
      : JobWatcher(signals, options, Words(ranks, own_host_name())) {}

  Outcome run(const std::vector<ProcessSpec>& ranks) {
    start(ranks);
    wait_until({}, [&] { return running_.empty() || has_failed(); });
    const auto all_gone = [&] { return !has_descendants(); };
    settle(all_gone);
    if (has_descendants() && has_failed()) {
      std::vector<pid_t> spared;
      for (const auto& [id, rank] : running_) {
        if (rank == leaving_rank()) spared.push_back(id);
      }
      ask_to_stop(interrupt() != 0 ? interrupt() : SIGTERM, spared);
      if (!await_end(all_gone)) kill_descendants();
    } else if (has_descendants()) {
      say("roundel: stopping processes that the ranks left running");
      stop_descendants(SIGTERM, kPatience);
    }
    return report();
  }

 private:
  void start(const std::vector<ProcessSpec>& ranks) {
    const FileDescriptor nothing = open_null();
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      const FileDescriptor out = output().connect(rank, OutputKind::kStdout);
      const FileDescriptor error = output().connect(rank, OutputKind::kStderr);
      const int input = rank == 0 ? STDIN_FILENO : nothing.get();
      ProcessSpec spec = ranks[rank];
      spec.variables[kReportSocketVariable] = reports_.name();
      running_.emplace(tree().spawn(spec, {input, out.get(), error.get()}), rank);
    }
  }

  std::vector<pollfd> poll_entries() override {
    std::vector<pollfd> entries = JobWatcher::poll_entries();
    entries.push_back({.fd = reports_.descriptor(), .events = POLLIN, .revents = 0});
    return entries;
  }

  void on_ready(std::span<const pollfd> entries) override {
    JobWatcher::on_ready(entries);
    if (entries.back().revents != 0) take_reports();
  }

  void on_exit(pid_t id, int wait_status) override {
    take_reports();  // What the rank said before it exited explains the exit.
    const auto rank = running_.extract(id);
    if (!rank) return;
    record_exit(rank.mapped(), wait_status);
    if (rank.mapped() == leaving_rank()) kill(-id, SIGTERM);  // Its children were spared with it.
  }

  void take_reports() {
    while (const auto report = reports_.take()) record_report(*report);
  }

  ReportSocket reports_;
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

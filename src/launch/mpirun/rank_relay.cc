#include "launch/mpirun/rank_relay.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <exception>
#include <string>

#include <fmt/core.h>

#include "core/ranks.h"
#include "launch/local/rank_environment.h"
#include "launch/mpirun/frames.h"
#include "launch/report/report_socket.h"
#include "launch/watcher.h"

namespace roundel::launch {
namespace {

constexpr std::size_t kReadBytes = std::size_t{64} << 10U;
constexpr std::size_t kMaxQueuedFrames = 64;
/// Longer than the launcher takes to stop a job that has failed.
constexpr auto kLongestStay = 3 * kPatience;
/// A report must fit in one frame, even if each of its bytes is escaped.
constexpr std::size_t kMaxReportText = kMaxFrameBytes / 2 - 128;

class RankRelay final : Watcher {
 public:
  // The rank inherits the descriptor through which it reaches Hydra.
  RankRelay(const SignalQueue& signals, int rank, std::chrono::seconds grace_period)
      : Watcher(signals, Descriptors::kAll), rank_(rank), longest_grace_(grace_period + kPatience) {
    // In packet mode each read of the pipe returns one write, so mpirun never splits a frame.
    fcntl(STDERR_FILENO, F_SETFL, fcntl(STDERR_FILENO, F_GETFL) | O_DIRECT);
  }

  int run(bool wants_result, const std::function<ProcessSpec()>& prepare) {
    send(FrameKind::kStarted, own_host_name());
    try {
      start(prepare(), wants_result);
    } catch (const std::exception& error) {
      say(fmt::format("roundel: {}", error.what()));
      on_exit(child_, W_EXITCODE(127, 0));
    }
    if (child_ != 0) supervise();
    finished_ = true;
    send(FrameKind::kFinished);
    flush();
    const auto may_leave = [&] { return released_ || is_orphaned(); };
    wait_until(Clock::now() + kLongestStay, may_leave);
    if (interrupt() != 0) wait_until(Clock::now() + longest_grace_, may_leave);
    return released_ ? 0 : exit_code(status_.value_or(SIGKILL));
  }

 private:
  struct Source {
    FrameKind kind;
    FileDescriptor pipe{};
  };

  void start(ProcessSpec spec, bool wants_result) {
    if (wants_result) {
      result_ = FileDescriptor(
          check_system_call(memfd_create("result", MFD_CLOEXEC), "create a file for the result"));
      spec.variables[kResultVariable] = fmt::format("/proc/{}/fd/{}", getpid(), result_.get());
    }
    spec.variables[kReportSocketVariable] = reports_.name();
    Pipe out = make_pipe();
    Pipe error = make_pipe();
    const FileDescriptor nothing = open_null();
    const int input = rank_ == 0 ? STDIN_FILENO : nothing.get();
    child_ = tree().spawn(spec, {input, out.write.get(), error.write.get()});
    sources_[0].pipe = std::move(out.read);
    sources_[1].pipe = std::move(error.read);
  }

  void supervise() {
    const auto is_ending = [&] { return status_ || interrupt() != 0; };
    while (!wait_until(Clock::now() + kBeatInterval, [&] { return is_ending() || lost_touch_; })) {
      if (queue_.empty()) send(FrameKind::kBeat);
    }
    // The launcher answers a silent peer at once, unless this is the host that is cut off.
    wait_until(Clock::now() + 2 * kTimeAfterFailure, is_ending);
    // The launcher wants the status of a rank that has failed and is on its way out.
    if (failing_ && interrupt() != 0) {
      wait_until(Clock::now() + longest_grace_, [&] { return status_ || is_hurried(); });
    }
    wait_until(Clock::now() + kSettlingTime,
               [&] { return !has_descendants() || status_ != 0 || interrupt() != 0; });
    if (has_descendants()) {
      if (status_ == 0 && interrupt() == 0) say("roundel: stopping what the rank left running");
      if (interrupt() != 0) {
        stop_descendants(interrupt(), longest_grace_);
      } else {
        stop_descendants(SIGTERM, status_ == 0 ? kPatience : kTimeAfterFailure);
      }
    }
    drain();
    std::string bytes(kReadBytes, '\0');
    while (result_.is_open()) {
      const ssize_t count = read(result_.get(), bytes.data(), bytes.size());
      if (count <= 0) break;
      send(FrameKind::kResult, std::string_view(bytes).substr(0, count));
      flush();
    }
  }

  void flush() {
    wait_until({}, [&] { return queue_.empty() || is_orphaned(); });
  }

  /// Takes what the pipes hold now.
  void drain() {
    for (Source& source : sources_) {
      int held = 0;
      if (source.pipe.is_open()) ioctl(source.pipe.get(), FIONREAD, &held);
      if (held > 0) read_from(source, held);
    }
  }

  void read_from(Source& source, std::size_t most) {
    std::string bytes(most, '\0');
    const ssize_t count = read(source.pipe.get(), bytes.data(), bytes.size());
    if (count <= 0) return source.pipe.close();
    send(source.kind, std::string_view(bytes).substr(0, count));
  }

  void pass_on_reports() {
    while (auto report = reports_.take()) {
      lost_touch_ = lost_touch_ || report->kind == Report::Kind::kSilentPeer;
      failing_ = failing_ || (report->kind == Report::Kind::kFailed && interrupt() == 0);
      report->text.resize(std::min(report->text.size(), kMaxReportText));
      drain();  // The traceback comes before the news that ends the job.
      send(FrameKind::kReport, encode(*report));
    }
  }

  void send(FrameKind kind, std::string_view data = {}) {
    std::ranges::move(encode_frames(rank_, kind, data), std::back_inserter(queue_));
  }

  std::vector<pollfd> poll_entries() override {
    const bool lagging = queue_.size() > kMaxQueuedFrames;
    return {
        {.fd = lagging ? -1 : sources_[0].pipe.get(), .events = POLLIN, .revents = 0},
        {.fd = lagging ? -1 : sources_[1].pipe.get(), .events = POLLIN, .revents = 0},
        {.fd = reports_.descriptor(), .events = POLLIN, .revents = 0},
        {.fd = queue_.empty() ? -1 : STDERR_FILENO, .events = POLLOUT, .revents = 0},
    };
  }

  void on_ready(std::span<const pollfd> entries) override {
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      if (entries[i].revents != 0) read_from(sources_[i], kReadBytes);
    }
    if (entries[sources_.size()].revents != 0) pass_on_reports();
    if (entries.back().revents == 0) return;
    const std::string& line = queue_.front();
    if (write(STDERR_FILENO, line.data(), line.size()) >= 0) {
      queue_.pop_front();
    } else if (errno != EAGAIN && errno != EINTR) {  // mpirun's daemon is gone.
      queue_.clear();
      Watcher::on_signal(kOrphanedSignal);
    }
  }

  void on_exit(pid_t id, int wait_status) override {
    if (id != child_ || status_) return;
    status_ = wait_status;
    pass_on_reports();
    drain();  // The rank's last words come first: their time decides the blame.
    send(FrameKind::kExited, std::to_string(wait_status));
  }

  void on_signal(int signal) override {
    const auto* carrier = std::ranges::find(kCarriers, signal, &Carrier::stand_in);
    if (carrier != kCarriers.end()) signal = carrier->signal;
    released_ = released_ || (finished_ && signal == kReleaseSignal);
    if (signal == kReleaseSignal && interrupt() != 0) return hurry();
    const int earlier = interrupt();
    Watcher::on_signal(signal);
    if (interrupt() == earlier || finished_ || failing_) return;
    send(FrameKind::kSignalled, std::to_string(signal));
  }

  void say(std::string_view line) override { send(FrameKind::kStderr, fmt::format("{}\n", line)); }

  int rank_;
  /// The launcher ends the grace period. This applies if it cannot.
  std::chrono::seconds longest_grace_;
  ReportSocket reports_;
  bool lost_touch_ = false;
  bool failing_ = false;
  pid_t child_ = 0;
  std::optional<int> status_;
  bool finished_ = false;
  bool released_ = false;
  std::array<Source, 2> sources_{{{.kind = FrameKind::kStdout}, {.kind = FrameKind::kStderr}}};
  FileDescriptor result_;
  std::deque<std::string> queue_;
};

}  // namespace

int relay_rank(int rank, bool wants_result, std::chrono::seconds grace_period,
               const std::function<ProcessSpec()>& prepare) {
  std::vector<int> signals{SIGINT, SIGTERM};
  for (const Carrier& carrier : kCarriers) signals.push_back(carrier.stand_in);
  const auto body = [&](const SignalQueue& queue) {
    try {
      return RankRelay(queue, rank, grace_period).run(wants_result, prepare);
    } catch (const std::exception& error) {
      ProcessTree::signal_all(SIGKILL);
      fmt::print(stderr, "roundel: rank {}: {}\n", rank, error.what());
      return 1;
    }
  };
  return run_guarded(body, signals);
}

}  // namespace roundel::launch

#include "launch/mpirun/mpirun_supervisor.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include <fmt/format.h>

#include "core/text.h"
#include "core/threads.h"
#include "launch/mpirun/frames.h"
#include "launch/mpirun/rank_relay.h"
#include "launch/report/job_watcher.h"
#include "os/words.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

constexpr std::size_t kReadBytes = std::size_t{64} << 10U;

/// mpirun has no terminal of its own, and Open MPI will not read another's.
FileDescriptor pipe_from_terminal() {
  Pipe pipe = make_pipe();
  start_thread("roundel-input", [sink = std::make_shared<FileDescriptor>(std::move(pipe.write))] {
    std::array<char, 4096> bytes{};
    while (true) {
      const ssize_t count = read(STDIN_FILENO, bytes.data(), bytes.size());
      if (count <= 0 || write_all(sink->get(), std::string_view(bytes.data(), count))) return;
    }
  }).detach();
  return std::move(pipe.read);
}

class MpirunSupervisor final : JobWatcher {
 public:
  MpirunSupervisor(const SignalQueue& signals, const MpirunJob& job)
      : JobWatcher(signals, job.supervision, job.host_of_rank),
        job_(job),
        ranks_(job.host_of_rank.size()) {}

  Outcome run() {
    start();
    const auto is_over = [&] { return status_ || has_failed() || all_finished(); };
    if (!wait_until(Clock::now() + job_.start_timeout,
                    [&] { return all_started() || is_over(); })) {
      record_fault(fmt::format("mpirun started no rank on {} within {} s; see --start-timeout",
                               hosts_before(Stage::kStarted),
                               std::chrono::duration<double>(job_.start_timeout).count()));
    }
    while (!wait_until(Clock::now() + kBeatInterval, is_over)) listen_for_silence();
    if (status_) record_mpirun_exit(*status_);
    settle([&] { return status_ || all_finished(); });
    stop();
    Outcome outcome = report();
    if (outcome.culprit) outcome.culprit->host = job_.host_of_rank[outcome.culprit->rank];
    return outcome;
  }

 private:
  enum class Stage : std::uint8_t { kAbsent, kStarted, kExited, kFinished };
  struct Rank {
    Stage stage = Stage::kAbsent;
    bool signalled = false;
    int missed_beats = 0;
    FileDescriptor result;
  };
  struct Source {
    FileDescriptor pipe;
    std::string line;
  };

  void start() {
    Pipe out = make_pipe();
    Pipe error = make_pipe();
    const FileDescriptor typed =
        isatty(STDIN_FILENO) != 0 ? pipe_from_terminal() : FileDescriptor();
    const int input = typed.is_open() ? typed.get() : STDIN_FILENO;
    mpirun_ = tree().spawn(job_.mpirun, {input, out.write.get(), error.write.get()});
    sources_[0].pipe = std::move(out.read);
    sources_[1].pipe = std::move(error.read);
    for (const Source& source : sources_) fcntl(source.pipe.get(), F_SETFL, O_NONBLOCK);
  }

  // Ranks name a silent peer sooner, but a host may have no peer left. This counts turns, and not
  // time, which also passes while the launcher is suspended or leaves the output unread.
  void listen_for_silence() {
    if (std::exchange(has_paused_, false) || job_.peer_timeout.count() == 0) return;
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (ranks_[rank].stage != Stage::kStarted) continue;
      const auto silence = ranks_[rank].missed_beats++ * kBeatInterval;
      if (silence < job_.peer_timeout + 2 * kBeatInterval) continue;
      record_fault(fmt::format("host {} is frozen or its link is cut: nothing has come for {} s",
                               host_of_rank()[rank], silence.count()));
    }
  }

  void record_mpirun_exit(int wait_status) {
    if (blame().has_failure() || (wait_status == 0 && all_finished())) return;
    std::string reason = fmt::format("mpirun ended with status {}", exit_code(wait_status));
    if (!all_started()) {
      reason += " and started no rank on " + hosts_before(Stage::kStarted);
    } else if (!all_finished()) {
      reason += " while ranks were running on " + hosts_before(Stage::kFinished);
    }
    record_fault(reason);
  }

  // mpirun is left to end by itself if it can, since only then does it remove its files.
  void stop() {
    stopping_ = true;
    const auto has_ended = [&] { return status_.has_value(); };
    if (!status_ && all_started()) {
      if (!all_finished()) stop_ranks();
      // A host that is cut off will never let mpirun end.
      if (all_finished() || !blame().has_silent_rank()) {
        pass_on(kReleaseSignal);
        wait_until(Clock::now() + 4 * kSettlingTime, has_ended);
      }
    }
    if (!status_) {
      kill(mpirun_, SIGTERM);
      wait_until(Clock::now() + 4 * kSettlingTime, has_ended);
    }
    // A daemon that loses mpirun kills its ranks.
    if (!status_ || has_failed()) kill_descendants();
    drain();
  }

  void stop_ranks() {
    const auto start = Clock::now();
    const auto all_gone = [&] { return status_ || all_finished(); };
    pass_on(interrupt() == SIGINT ? SIGINT : SIGTERM);
    if (await_end(all_gone)) return;
    // Signals may overtake each other, and a relay must have the first to understand the second.
    wait_until(start + kSettlingTime, [&] {
      return status_ || std::ranges::all_of(ranks_, [](const Rank& rank) {
               return rank.signalled || rank.stage == Stage::kFinished;
             });
    });
    pass_on(kReleaseSignal);
    wait_until(Clock::now() + kSettlingTime, all_gone);
  }

  // As when one host is pre-empted: the other ranks may want to save.
  [[nodiscard]] bool owes_grace() const override {
    return JobWatcher::owes_grace() || signalled_from_outside_;
  }

  void pass_on(int signal) {
    if (status_) return;
    if (is_open_mpi(job_.flavour)) {
      const auto* carrier = std::ranges::find(kCarriers, signal, &Carrier::signal);
      if (carrier != kCarriers.end()) signal = carrier->stand_in;
    } else if (signal == SIGUSR2 || signal == SIGTSTP) {
      return say(fmt::format("roundel: this mpirun cannot pass on {}", signal_name(signal)));
    }
    kill(mpirun_, signal);
  }

  void on_signal(int signal) override {
    if (signal != SIGUSR1 && signal != SIGUSR2 && signal != SIGTSTP && signal != SIGCONT) {
      JobWatcher::on_signal(signal);
    } else if (all_started() && (!stopping_ || signal != kReleaseSignal)) {
      pass_on(signal);
    }
  }

  void on_exit(pid_t id, int wait_status) override {
    if (id != mpirun_) return;
    status_ = wait_status;
    drain();
  }

  std::vector<pollfd> poll_entries() override {
    std::vector<pollfd> entries = JobWatcher::poll_entries();
    // Once the job is stopping, how the ranks end matters more than the memory.
    const bool pause = output().is_lagging() && !stopping_;
    has_paused_ = has_paused_ || pause;
    for (const Source& source : sources_) {
      entries.push_back({.fd = pause ? -1 : source.pipe.get(), .events = POLLIN, .revents = 0});
    }
    return entries;
  }

  void on_ready(std::span<const pollfd> entries) override {
    JobWatcher::on_ready(entries);
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      if (entries.last(sources_.size())[i].revents != 0) read_from(sources_[i]);
    }
  }

  void drain() {
    for (Source& source : sources_) {
      while (source.pipe.is_open() && read_from(source)) continue;
    }
  }

  bool read_from(Source& source) {
    const ssize_t count = read(source.pipe.get(), buffer_.data(), buffer_.size());
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (count <= 0) {
      source.pipe.close();
      take_line(std::exchange(source.line, {}));
      return false;
    }
    for (std::string_view bytes(buffer_.data(), count); !bytes.empty();) {
      const std::size_t end = std::min(bytes.find('\n'), bytes.size() - 1) + 1;
      source.line += bytes.substr(0, end);
      bytes.remove_prefix(end);
      if (source.line.ends_with('\n') || source.line.size() > kReadBytes) {
        take_line(std::exchange(source.line, {}));
      }
    }
    return true;
  }

  void take_line(std::string_view line) {
    if (const auto frame = decode_frame(line); frame && frame->rank < std::ssize(ranks_)) {
      return take_frame(*frame);
    }
    // What mpirun makes of our way to stop a job would only mislead, as would a harmless race.
    const auto has = [&](std::string_view text) { return line.find(text) != std::string::npos; };
    const bool is_noise = stopping_ || has("Forwarding signal") || has("Warning: setpgid(");
    if (!is_noise && !trim(line).empty()) say(line.substr(0, line.find('\n')));
  }

  void take_frame(const Frame& frame) {
    Rank& rank = ranks_[frame.rank];
    std::string& host = host_of_rank()[frame.rank];  // As planned, until the rank has told.
    rank.missed_beats = 0;
    switch (frame.kind) {
      case FrameKind::kBeat:
        break;
      case FrameKind::kStarted:
        rank.stage = Stage::kStarted;
        host = frame.data;
        ++started_;
        break;
      case FrameKind::kStdout:
      case FrameKind::kStderr: {
        const OutputKind kind =
            frame.kind == FrameKind::kStdout ? OutputKind::kStdout : OutputKind::kStderr;
        if (!output().feed(frame.rank, kind, frame.data, Clock::now())) {
          record_fault("the job was stopped because nobody reads its output");
        }
        break;
      }
      case FrameKind::kResult:
        store_result(frame, rank.result);
        break;
      case FrameKind::kReport:
        if (const auto report = decode_report(frame.data)) record_report(*report);
        break;
      case FrameKind::kSignalled:
        signalled_from_outside_ = signalled_from_outside_ || (!stopping_ && !has_failed());
        rank.signalled = true;
        record_fault(fmt::format("mpirun or the system stopped rank {} on {} with {}", frame.rank,
                                 host, signal_name(whole_number(frame.data).value_or(0))));
        break;
      case FrameKind::kExited:
        rank.stage = Stage::kExited;
        if (!rank.signalled) record_exit(frame.rank, whole_number(frame.data).value_or(1));
        break;
      case FrameKind::kFinished:
        rank.stage = Stage::kFinished;
        rank.result.close();
        ++finished_;
        break;
    }
  }

  void store_result(const Frame& frame, FileDescriptor& file) const {
    const std::filesystem::path path = job_.results / std::to_string(frame.rank);
    if (!file.is_open()) {
      file = FileDescriptor(check_system_call(
          open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), "store a result"));
    }
    if (const std::error_code error = write_all(file.get(), frame.data)) {
      throw Error(fmt::format("cannot write to '{}': {}", path.string(), error.message()));
    }
  }

  [[nodiscard]] bool all_started() const { return started_ >= ranks_.size(); }
  [[nodiscard]] bool all_finished() const { return finished_ >= ranks_.size(); }

  /// The hosts that have a rank which has not reached `stage`.
  [[nodiscard]] std::string hosts_before(Stage stage) const {
    Words hosts;
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      const std::string& host = host_of_rank()[rank];
      if (ranks_[rank].stage >= stage || (!hosts.empty() && hosts.back() == host)) continue;
      hosts.push_back(host);
    }
    return fmt::format("{}", fmt::join(hosts, ", "));
  }

  const MpirunJob& job_;
  std::vector<Rank> ranks_;
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
  pid_t mpirun_ = 0;
  std::optional<int> status_;
  bool stopping_ = false;
  bool has_paused_ = false;
  bool signalled_from_outside_ = false;
  std::array<Source, 2> sources_;
  std::vector<char> buffer_ = std::vector<char>(kReadBytes);
};

}  // namespace

Outcome supervise_mpirun(const MpirunJob& job) {
  return watch_guarded(
      [&](const SignalQueue& signals) { return MpirunSupervisor(signals, job).run(); });
}

}  // namespace roundel::launch

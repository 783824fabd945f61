#include "transport/mpi/session.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include <fmt/core.h>

#include "core/launchers.h"
#include "core/log.h"
#include "core/process.h"
#include "roundel/errors.h"
#include "transport/mpi/communicator.h"
#include "transport/mpi/search.h"

namespace roundel::mpi {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// Ends the process, with a message, if it lives longer than the start timeout.
class StartWatchdog {
 public:
  explicit StartWatchdog(const Config& config)
      : thread_(start_background_thread("roundel-start", [this, &config] { watch(config); })) {}
  StartWatchdog(const StartWatchdog&) = delete;
  StartWatchdog& operator=(const StartWatchdog&) = delete;
  ~StartWatchdog() {
    started_.set_value();
    thread_.join();
  }

 private:
  void watch(const Config& config) const {
    if (news_.wait_for(config.start_timeout) == std::future_status::ready) return;
    Log(config).write(
        LogLevel::kFatal,
        fmt::format(
            "MPI did not connect the {} ranks within {} s: one has not called init(), or "
            "the hosts cannot reach each other; if start-up is just slow, raise "
            "ROUNDEL_START_TIMEOUT",
            config.placement.size == kSizeFromMpi ? "job's" : std::to_string(config.placement.size),
            std::chrono::duration<double>(config.start_timeout).count()));
    // MPICH's launcher ends a job whose rank is killed, but not one whose rank exits.
    if (config.launcher == Launcher::kMpich && !config.supervised) kill(getpid(), SIGKILL);
    _exit(EXIT_FAILURE);
  }

  std::promise<void> started_;
  std::future<void> news_ = started_.get_future();
  std::thread thread_;
};

class Session {
 public:
  /// Null until MPI has started. Never destroyed, since it works while the process exits.
  static inline std::atomic<Session*> instance = nullptr;
  static inline std::mutex starting;

  explicit Session(const Config& config)
      : api_(open_library(config)),
        must_abort_(!config.supervised && config.launcher != Launcher::kOpenMpi) {
    int started = 0;
    api_.initialized(&started);
    if (started == 0) {
      const StartWatchdog watchdog(config);
      api_.check(
          api_.init_thread(nullptr, nullptr,
                           config.mpi_threads ? api_.thread_multiple : api_.thread_serialized,
                           &thread_level_),
          "start");
      owns_mpi_ = true;
    }
    require_running();
    api_.query_thread(&thread_level_);
    Log(config).write(LogLevel::kInfo,
                      fmt::format("using {}, from {}", to_string(api_.family), quote(api_.path)));

    // MPI_Finalize, whoever calls it, begins by deleting the attributes of MPI_COMM_SELF.
    int key = 0;
    const auto copy_nothing = [](Handle, int, void*, void*, void*, int* copied) {
      return *copied = 0;
    };
    const auto on_finalize = [](Handle, int, void* session, void*) {
      static_cast<Session*>(session)->wind_down(/*failed=*/false);
      return 0;
    };
    api_.check(api_.comm_create_keyval(copy_nothing, on_finalize, &key, nullptr), "make a key");
    api_.check(api_.comm_set_attr(api_.self, key, this), "set an attribute");
    on_exit([](int status, void* session) { static_cast<Session*>(session)->end(status); }, this);
  }

  [[nodiscard]] bool allows_threads() const { return thread_level_ == api_.thread_multiple; }
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  /// Returns the size of the job.
  int check(const Config& config) {
    const auto held = lock();
    require_running();
    int size = 0;
    int rank = 0;
    api_.comm_size(api_.world, &size);
    api_.comm_rank(api_.world, &rank);
    if (config.placement.size == kSizeFromMpi) {
      // An MPI that cannot talk to the launcher takes every process for a job of one.
      if (size > 1 && rank == config.placement.rank) return size;
      throw UsageError(fmt::format(
          "the launcher made this process rank {} and gave no size, but {} sees rank {} of {}; set "
          "ROUNDEL_MPI_LIBRARY to the library that belongs to this launcher, or start a process "
          "that is to run alone with `roundel run -np 1`",
          config.placement.rank, quote(api_.path), rank, size));
    }
    if (size == config.placement.size && rank == config.placement.rank) return size;
    throw UsageError(fmt::format(
        "the launcher made this process rank {} of {}, but {} sees rank {} of {}; {}",
        config.placement.rank, config.placement.size, quote(api_.path), rank, size,
        config.launcher == Launcher::kSlurm
            ? "pass srun the --mpi that this MPI needs: pmix for Open MPI, pmi2 for MPICH"
            : "set ROUNDEL_MPI_LIBRARY to the library that belongs to this mpirun"));
  }

  std::shared_ptr<Communicator> open(const Config& config, std::span<const int> members,
                                     std::span<const std::byte> greeting,
                                     std::span<std::byte> greetings) {
    if (thread_level_ < api_.thread_serialized) {
      throw UsageError(
          "MPI was started for a single thread, but Roundel calls it from several; start it with "
          "MPI_THREAD_MULTIPLE, which is mpi4py's default");
    }
    const auto held = lock();
    if (ending_) throw UsageError("MPI has been finalized, or is about to be");
    const StartWatchdog watchdog(config);
    const auto& opened = communicators_.emplace_back(std::make_shared<Communicator>(api_, members));
    if (!keeper_.joinable()) keeper_ = start_background_thread("roundel-mpi", [this] { keep(); });
    opened->allgather(greeting, greetings);
    return opened;
  }

  void before_end(std::function<void()> leave) {
    const auto held = lock();
    leavers_.push_back(std::move(leave));
  }
  void abandon() { abandoned_ = true; }

  void stop_threads() {
    if (fork_detector_.in_forked_child()) return;
    auto held = lock();
    ending_ = true;
    const auto leavers = std::exchange(leavers_, {});
    std::thread keeper = std::move(keeper_);
    held.unlock();
    stop_keeping_.notify_all();
    if (keeper.joinable()) keeper.join();
    for (const auto& leave : leavers) leave();
  }

 private:
  void require_running() const {
    int ended = 0;
    api_.finalized(&ended);
    if (ended != 0) throw UsageError("MPI has been finalized, and cannot start again in a process");
  }

  /// `succeeded`: the process is known to end well. If it fails, it has exited within the patience.
  void tend_all(bool succeeded) {
    for (const auto& communicator : communicators_) communicator->tend(succeeded ? 0s : 5s);
    std::erase_if(communicators_, [](const auto& each) { return each->freed(); });
  }

  // MPI moves data only inside its calls, and may hold back a message that it has reported as sent.
  // This thread gets such messages out while the program computes, and after it has shut down.
  void keep() {
    auto held = lock();
    while (!stop_keeping_.wait_for(held, 50ms, [this] { return ending_; })) {
      tend_all(/*succeeded=*/false);
    }
  }

  /// Waits for the other ranks, as MPI_Finalize would, but without spinning. After a failure it
  /// only gets this rank's farewells out.
  void wind_down(bool failed) {
    if (wound_down_.exchange(true)) return;
    stop_threads();

    const auto held = lock();
    for (const auto& communicator : communicators_) communicator->close(/*all_well=*/false);
    const Clock::time_point start = Clock::now();
    const bool succeeded = !failed && !abandoned_;
    for (tend_all(succeeded); !communicators_.empty(); tend_all(succeeded)) {
      const Clock::duration waited = Clock::now() - start;
      const bool flushed = std::ranges::all_of(communicators_, &Communicator::flushed);
      if (!succeeded && waited > (flushed ? 10ms : 500ms)) return;
      std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 8, 100us, 20ms));
    }
  }

  // A process that fails must not wait for the others.
  void end(int status) {
    if (fork_detector_.in_forked_child()) return;
    wind_down(/*failed=*/status != 0);
    int ended = 0;
    api_.finalized(&ended);
    if (!owns_mpi_ || ended != 0) return;
    if (status == 0 && !abandoned_) {
      api_.finalize();
    } else if (must_abort_) {
      std::fflush(nullptr);
      api_.abort(api_.world, status == 0 ? EXIT_FAILURE : status);
    }
  }

  const Api api_;
  /// Open MPI's launcher and ours end a job when a rank exits with an error. Others must be told
  /// to.
  const bool must_abort_;
  const ForkDetector fork_detector_;
  bool owns_mpi_ = false;
  int thread_level_ = 0;
  std::atomic<bool> abandoned_ = false;
  std::atomic<bool> wound_down_ = false;

  /// Held during every call to MPI, and guards the rest.
  std::mutex mutex_;
  std::vector<std::shared_ptr<Communicator>> communicators_;
  std::vector<std::function<void()>> leavers_;
  bool ending_ = false;
  std::condition_variable stop_keeping_;
  std::thread keeper_;
};

class MpiPointToPoint final : public PointToPoint {
 public:
  MpiPointToPoint(Session& session, std::shared_ptr<Communicator> communicator)
      : session_(session), communicator_(std::move(communicator)) {}
  MpiPointToPoint(const MpiPointToPoint&) = delete;
  MpiPointToPoint& operator=(const MpiPointToPoint&) = delete;
  ~MpiPointToPoint() override { close(/*all_well=*/false); }

  [[nodiscard]] int max_tag() const override { return communicator_->max_tag(); }
  void send(const std::shared_ptr<MessageBuffer>& buffer, std::span<const std::byte> bytes,
            int rank, int tag, Finish finish) override {
    const auto held = session_.lock();
    communicator_->send(buffer, bytes, rank, tag, finish);
  }
  void receive(const std::shared_ptr<MessageBuffer>& buffer, std::span<std::byte> bytes, int rank,
               int tag) override {
    const auto held = session_.lock();
    communicator_->receive(buffer, bytes, rank, tag);
  }
  void poll() override {
    const auto held = session_.lock();
    communicator_->poll();
  }
  [[nodiscard]] std::span<const Failure> failures() const override {
    return communicator_->failures();
  }
  void withdraw(int first, int last) override {
    const auto held = session_.lock();
    communicator_->withdraw(first, last);
  }
  void close(bool all_well) override {
    const auto held = session_.lock();
    communicator_->close(all_well);
  }
  void abandon() override { session_.abandon(); }

  bool post(int rank, std::string_view note) override {
    const auto held = session_.lock();
    return communicator_->post(rank, note);
  }
  std::vector<Note> collect() override {
    const auto held = session_.lock();
    return communicator_->collect();
  }

 private:
  Session& session_;
  std::shared_ptr<Communicator> communicator_;
};

}  // namespace

void load(const Config& config) { open_library(config); }

int start(const Config& config) {
  const std::scoped_lock lock(Session::starting);
  if (Session::instance == nullptr) Session::instance = new Session(config);
  return Session::instance.load()->check(config);
}

bool threads_supported(const Config& config) {
  const Session* const session = Session::instance;
  return session != nullptr ? session->allows_threads() : config.mpi_threads;
}

std::shared_ptr<PointToPoint> connect(const Config& config, std::span<const int> members,
                                      std::span<const std::byte> greeting,
                                      std::span<std::byte> greetings) {
  start(config);
  Session& session = *Session::instance;
  return std::make_shared<MpiPointToPoint>(session,
                                           session.open(config, members, greeting, greetings));
}

void before_end(std::function<void()> leave) {
  if (Session* const session = Session::instance) session->before_end(std::move(leave));
}

void stop_threads() {
  if (Session* const session = Session::instance) session->stop_threads();
}

}  // namespace roundel::mpi

#include "engine/engine.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include <fmt/core.h>

#include "core/spin.h"
#include "engine/eager.h"
#include "engine/gpu_executor.h"
#include "engine/operands.h"
#include "engine/set_ids.h"
#include "engine/validation.h"
#include "roundel/errors.h"
#include "transport/device/backends.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

// Waking from sleep costs tens of microseconds, so a caller, who has nothing else to do, first
// spins and then yields. The progress thread shares its core with the computation, and only spins.
constexpr auto kSpinTime = 30us;
constexpr auto kYieldTime = 1ms;
// Reading the clock costs as much as a poll; a peer that is on time answers within this many.
constexpr int kPollsBeforeClock = 32;
// Other process sets stand still meanwhile.
constexpr auto kShortcutTime = 20us;
constexpr auto kLongestSleep = 250ms;

std::shared_ptr<Operation> make_operation(Request&& request, Result&& result) {
  auto operation = std::make_shared<Operation>();
  operation->request = std::move(request);
  operation->result = std::move(result);
  return operation;
}

void write_announcement(Operation& operation, const Membership& membership) {
  if (is_send_or_receive(operation.request.collective)) return;
  Payload data;
  const bool eager = is_eager(operation.request, membership, data);
  announce(operation.request, membership.size(), eager ? &data : nullptr, operation.announcement);
}

}  // namespace

/// Keeps the progress thread out of the way while it lasts.
class Engine::Loan {
 public:
  explicit Loan(Engine& engine) : engine_(engine) { ++engine_.borrowers_; }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    --engine_.borrowers_;
    if (engine_.unfinished_ > 0) engine_.call_progress_thread();
  }

 private:
  Engine& engine_;
};

Engine::Engine(Config config, std::unique_ptr<Transport> transport)
    : config_(std::move(config)),
      log_(config_),
      transport_(std::move(transport)),
      may_spin_(!transport_->oversubscribed()),
      reporter_(config_),
      recorder_(config_.summary),
      timeline_(config_, *transport_, recorder_),
      watchdog_(config_, *transport_, timeline_, access_for_watchdog()),
      gpus_(std::make_unique<SharedGpuState>()),
      messenger_(config_.placement.rank, *transport_,
                 {.report_loss = [this](const Departure& loss) { report_loss(loss); },
                  .open_pair = [this](int peer) { return open_pair(peer); }}) {
  device::configure_backends(config_);
  std::vector<int> everybody(config_.placement.size);
  std::iota(everybody.begin(), everybody.end(), 0);
  open_set(0, std::move(everybody), {});
  progress_thread_ = start_background_thread("roundel-engine", [this] { run_progress_thread(); });
  if (!config_.progress_cpus.empty()) pin_progress_thread();
  try {
    watchdog_.start();
  } catch (const std::exception& error) {
    shutdown(error.what());  // No destructor will join the progress thread.
    throw;
  }
}

Engine::~Engine() { shutdown(); }

void Engine::pin_progress_thread() {
  const auto index = static_cast<std::size_t>(config_.placement.local_rank);
  cpu_set_t cpus{};
  if (index < config_.progress_cpus.size()) CPU_SET(config_.progress_cpus[index], &cpus);
  if (pthread_setaffinity_np(progress_thread_.native_handle(), sizeof cpus, &cpus) == 0) return;
  log_.write(LogLevel::kWarning,
             fmt::format("ROUNDEL_THREAD_AFFINITY has no usable CPU for local rank {}, so its "
                         "progress thread is not pinned",
                         index));
}

void Engine::require_own_process() const {
  if (!in_forked_child()) return;
  throw UsageError(fmt::format("this process was forked from rank {} and cannot communicate for it",
                               config_.placement.rank));
}

Reservation Engine::reserve(const std::vector<int>& ranks) {
  require_own_process();
  const std::scoped_lock lock(drive_mutex_);
  return transport_->reserve(ranks);
}

std::shared_ptr<ProcessSet> Engine::open_set(int id, std::vector<int> ranks,
                                             std::span<const Reservation> by_member) {
  const std::scoped_lock lock(drive_mutex_, sets_mutex_);
  if (stopping_) throw ShutdownError("this rank has shut down");
  const bool included = std::ranges::binary_search(ranks, config_.placement.rank);
  std::unique_ptr<Channel> channel =
      included ? transport_->open_channel(ranks, by_member) : nullptr;
  return add_set(id, std::move(ranks), std::move(channel));
}

std::shared_ptr<ProcessSet> Engine::open_pair(int peer) {
  const std::scoped_lock lock(sets_mutex_);
  const auto [low, high] = std::minmax(config_.placement.rank, peer);
  const std::int64_t id = id_of_pair(low, high, config_.placement.size);
  if (!std::in_range<int>(id)) {
    throw UsageError("tensors on devices can be sent only in a job of at most 32,767 ranks");
  }
  return add_set(static_cast<int>(id), {low, high}, transport_->open_pair_channel(peer));
}

std::shared_ptr<ProcessSet> Engine::add_set(int id, std::vector<int> ranks,
                                            std::unique_ptr<Channel> channel) {
  auto set = std::make_shared<ProcessSet>(id, std::move(ranks), config_.placement.rank,
                                          std::move(channel), config_.staging_bytes);
  set->serve_devices(config_, *gpus_, [this] { transport_->wake(); });
  return sets_.emplace_back(std::move(set));
}

void Engine::remove_set(ProcessSet& set, const std::optional<Departure>& leaving) {
  set.await_devices();
  Operations finished;
  {
    const std::scoped_lock lock(drive_mutex_, sets_mutex_);
    const auto found = std::ranges::find(sets_, set.id(), &ProcessSet::id);
    if (found == sets_.end()) return;
    if (!leaving) {
      const UsageError removal(fmt::format("process set {} was removed", set.id()));
      close_set(set, std::make_exception_ptr(removal), finished);
    } else if (!set.closure()) {
      close_set(set, std::make_exception_ptr(DepartureError(*leaving)), finished, leaving);
    }
    sets_.erase(found);
  }
  complete(finished);
}

void Engine::close_set(ProcessSet& set, const std::exception_ptr& reason, Operations& finished,
                       const std::optional<Departure>& leaving) {
  if (leaving) set.leave(*leaving);
  set.close(reason, finished);
  messenger_.close(set, leaving, finished);
}

void Engine::report_loss(const Departure& loss) {
  if (loss.cause == Departure::Cause::kLeftSet) return reporter_.report_leaver(loss);
  reporter_.report_loss(loss);
  watchdog_.spare(loss.culprit);
}

std::vector<std::shared_ptr<ProcessSet>> Engine::sets() const {
  const std::scoped_lock lock(sets_mutex_);
  return sets_;
}

std::shared_ptr<ProcessSet> Engine::find_set(int id) const {
  const std::scoped_lock lock(sets_mutex_);
  const auto found = std::ranges::find(sets_, id, &ProcessSet::id);
  return found == sets_.end() ? nullptr : *found;
}

void Engine::validate(ProcessSet& set, const Request& request) {
  require_own_process();
  const Membership& membership = set.membership();
  if (request.collective > Collective::kJoin) {
    throw UsageError(fmt::format("{} is not a collective", static_cast<int>(request.collective)));
  }
  if (const auto fault = find_fault(request, membership)) refuse(set, request, *fault);
}

void Engine::refuse(ProcessSet& set, const Request& request, std::string_view fault) {
  decline(set, request.collective, request.name.substr(0, kMaxNameBytes), fault);
  throw UsageError(fmt::format("{}: {}", describe(request), fault));
}

void Engine::provide_outputs(ProcessSet& set, Request& request, Result& result) {
  if (has_uneven_rows(request.collective) || is_send_or_receive(request.collective)) return;
  const Membership& membership = set.membership();
  try {
    for (std::size_t index = 0; index < request.operands.size(); ++index) {
      Operand& operand = request.operands[index];
      if (operand.output != nullptr || request.collective == Collective::kOptimizerStep) continue;
      operand.output =
          request.collective == Collective::kReducescatter
              ? allocate_output(
                    request, result, index,
                    with_rows(operand.shape, rows_for(operand, membership.self, membership.size())))
              : allocate_output(request, result, index, operand.shape);
    }
  } catch (...) {
    decline(set, request.collective, request.name,
            fmt::format("it has no room for its output: {}", message_of(std::current_exception())));
    throw;
  }
}

bool Engine::enqueue(ProcessSet& set, const std::shared_ptr<Operation>& operation) {
  // Counted first, because another thread may finish it at once.
  ++unfinished_;
  if (recorder_.active() && !operation->declined) recorder_.begin(*operation, set.id());
  const auto take_back = [&] {
    --unfinished_;
    recorder_.cancel(*operation);
  };
  try {
    if (is_send_or_receive(operation->request.collective)) {
      messenger_.enqueue(set.shared_from_this(), operation);
      return true;
    }
    if (set.enqueue(operation)) return true;
  } catch (...) {
    take_back();
    throw;
  }
  take_back();
  return false;
}

void Engine::submit(ProcessSet& set, const std::shared_ptr<Operation>& operation) {
  if (enqueue(set, operation)) return;
  // On another rank the first use of the name may have ended in time. Its second must not be left
  // to pair with this rank's third.
  refuse(set, operation->request, "an operation of that name is still in flight");
}

std::shared_ptr<Operation> Engine::start(ProcessSet& set, Request&& request) {
  validate(set, request);
  Result result;
  provide_outputs(set, request, result);
  std::shared_ptr<Operation> operation = make_operation(std::move(request), std::move(result));
  write_announcement(*operation, set.membership());
  try {
    submit(set, operation);
  } catch (const PeerLostError&) {
    // Whether a peer is known to have left by now is a matter of timing. So only a wait tells of
    // it, and ranks that exit without waiting for the same operations all end well.
    operation->error = std::current_exception();
    ++unfinished_;
    complete({operation});
    return operation;
  }
  call_progress_thread();
  return operation;
}

std::shared_ptr<Operation> Engine::attempt(ProcessSet& set, Request&& request, Duration patience,
                                           Result& result) {
  using Outcome = ProcessSet::Outcome;
  validate(set, request);
  provide_outputs(set, request, result);
  std::unique_lock driving(drive_mutex_, std::try_to_lock);
  // A shortcut leaves nothing for the recorder to time.
  const Outcome outcome = driving && !recorder_.active()
                              ? set.try_shortcut(request, result, may_spin_ ? kShortcutTime : 0us)
                              : Outcome::kNotTried;
  if (outcome == Outcome::kFinished) {
    driving.unlock();
    if (request.on_done) request.on_done(result, nullptr);
    return nullptr;
  }

  const Loan loan(*this);
  std::shared_ptr<Operation> operation = make_operation(std::move(request), std::move(result));
  if (outcome == Outcome::kAnnounced) {
    ++unfinished_;
    set.adopt(operation);
    driving.unlock();
  } else {
    driving = {};
    write_announcement(*operation, set.membership());
    submit(set, operation);
  }
  drive(*operation, patience);
  return operation;
}

void Engine::wait_for(Operation& operation, Duration patience) {
  if (operation.done || in_forked_child()) return;
  const Loan loan(*this);
  drive(operation, patience);
}

void Engine::decline(ProcessSet& set, Collective collective, std::string name,
                     std::string_view reason) {
  if (!set.included() || in_forked_child() || is_send_or_receive(collective)) return;
  auto operation = std::make_shared<Operation>();
  operation->declined = true;
  operation->announcement = announce_declined(collective, name, reason);
  operation->request = {.collective = collective, .name = std::move(name)};
  const Loan loan(*this);
  try {
    enqueue(set, operation);
  } catch (const Error&) {
    return;  // The set is closed, so nobody can be waiting on it.
  }
  // The caller is about to throw and may well exit, so the reason is sent at once if it can be.
  try_poll();
}

void Engine::drive(Operation& operation, Duration patience) {
  const watch::Recorder::Wait wait(recorder_);
  const auto done = [&] { return operation.done.load(); };
  constexpr Clock::time_point kNotWaiting = Clock::time_point::max();
  Clock::time_point waiting_since = kNotWaiting;
  Clock::time_point idle_since;
  // A caller that comes back after a look at its signals must not start spinning all over again.
  bool drowsy = !may_spin_ || operation.sleeper.load(std::memory_order_relaxed) != 0;
  for (int idle_polls = 0; !done();) {
    if (try_poll()) {
      idle_polls = 0;
      drowsy = !may_spin_;
      // A transfer that is moving is not a wait, however long it takes.
      if (operation.transferring.load(std::memory_order_relaxed)) waiting_since = kNotWaiting;
      continue;
    }
    if (!drowsy && idle_polls++ < kPollsBeforeClock) {
      relax_processor();
      continue;
    }

    const Clock::time_point now = Clock::now();
    if (idle_polls == kPollsBeforeClock + 1) idle_since = now;
    waiting_since = std::min(waiting_since, now);
    const Duration left = patience - (now - waiting_since);
    if (left <= 0ns) return;
    if (drowsy || now - idle_since >= kYieldTime) {
      operation.holds_thread.store(patience == kForever, std::memory_order_relaxed);
      operation.slept_at.store(now, std::memory_order_relaxed);
      operation.sleeper.store(gettid(), std::memory_order_relaxed);
      sleep(left, done);
      // Whatever ended the sleep early is likely to be followed by more.
      if (may_spin_ && Clock::now() - now < std::min<Duration>(left, kLongestSleep)) {
        idle_polls = 0;
        drowsy = false;
      }
    } else if (now - idle_since < kSpinTime) {
      relax_processor();
    } else {
      std::this_thread::yield();
    }
  }
}

void Engine::call_progress_thread() {
  if (borrowers_ == 0) {
    // Taking the mutex ensures that the thread is not between its check and its wait.
    {
      const std::scoped_lock lock(idle_mutex_);
    }
    work_available_.notify_one();
  }
  transport_->wake();
}

void Engine::run_progress_thread() {
  const auto not_needed = [this] { return stopping_ || unfinished_ == 0 || borrowers_ > 0; };
  while (!stopping_) {
    {
      std::unique_lock lock(idle_mutex_);
      work_available_.wait(lock, [&] { return stopping_ || !not_needed(); });
    }
    for (Clock::time_point idle_since = Clock::now(); !not_needed();) {
      if (try_poll()) {
        idle_since = Clock::now();
      } else if (may_spin_ && Clock::now() - idle_since < kSpinTime) {
        relax_processor();
      } else {
        sleep(kForever, not_needed);
      }
    }
  }
}

bool Engine::try_poll() {
  std::unique_lock driving(drive_mutex_, std::try_to_lock);
  return driving && poll(std::move(driving));
}

bool Engine::poll(std::unique_lock<std::mutex> driving) {
  if (snapshot_wanted_at_.load(std::memory_order_relaxed) != Clock::time_point()) {
    const std::scoped_lock lock(snapshot_mutex_);
    const Clock::time_point at = snapshot_wanted_at_.exchange({});
    if (at != Clock::time_point()) left_snapshot_ = inspect_sets(at);
  }
  Operations finished;
  bool advanced = false;
  for (const std::shared_ptr<ProcessSet>& set : sets_) {
    try {
      advanced |= set->advance(finished);
    } catch (const DepartureError& loss) {
      const Departure departure = loss.departure();
      report_loss(departure);
      // Members that are not told of the first to leave hear of it from those that are.
      const bool leaves = departure.cause == Departure::Cause::kLeftSet;
      close_set(*set, std::current_exception(), finished,
                leaves ? std::optional(departure) : std::nullopt);
    } catch (...) {
      // This rank has fallen out of step, and its peers would wait for it for ever.
      leave(reporter_.report_failure(message_of(std::current_exception())));
      close_set(*set, std::current_exception(), finished);
    }
  }
  try {
    advanced |= messenger_.advance(finished);
  } catch (...) {
    leave(reporter_.report_failure(message_of(std::current_exception())));
    for (const auto& set : sets_) close_set(*set, std::current_exception(), finished);
  }
  driving.unlock();
  complete(finished);
  return advanced || !finished.empty();
}

template <typename Stop>
void Engine::sleep(Duration limit, Stop stop) {
  transport_->sleep(std::min<Duration>(limit, kLongestSleep),
                    [&] { return !poll(std::unique_lock(drive_mutex_)) && !stop(); });
}

void Engine::complete(const Operations& finished) {
  if (finished.empty()) return;
  unfinished_ -= finished.size();
  for (const std::shared_ptr<Operation>& operation : finished) {
    if (operation->timing) {
      recorder_.end(*operation, operation->error ? message_of(operation->error) : "");
    }
    Request& request = operation->request;
    if (request.on_done) request.on_done(operation->result, operation->error);
    // The callbacks may own buffers, or the handle that owns this operation.
    request.on_done = nullptr;
    request.allocate = nullptr;
    operation->done = true;
  }
  transport_->wake();
}

watch::Watchdog::EngineAccess Engine::access_for_watchdog() {
  return {.snapshot = [this](Clock::time_point now) { return snapshot(now); },
          .record_unfinished = [this](const std::string& error) { record_unfinished(error); },
          .report = [this](const Departure& verdict) { reporter_.report_verdict(verdict); },
          .abort = [this](const Departure& verdict) { abort(verdict); },
          .members =
              [this](int id) {
                const std::shared_ptr<ProcessSet> set = find_set(id);
                return set ? set->ranks() : std::vector<int>();
              },
          .look_at_gpus = [this](Clock::time_point now) { gpus_->releaser.look(now); }};
}

// Polls can follow each other with no gap, as when MPI yields within each on a busy machine. So if
// one is under way, the next leaves a snapshot for the watchdog's next turn.
std::optional<watch::Snapshot> Engine::snapshot(Clock::time_point now) {
  const bool is_idle = unfinished_ == 0;
  std::unique_lock driving(drive_mutex_, std::defer_lock);
  const bool must_ask = !is_idle && !driving.try_lock();
  const std::scoped_lock lock(snapshot_mutex_);
  snapshot_wanted_at_ = must_ask ? now : Clock::time_point();
  std::optional<watch::Snapshot> left = std::exchange(left_snapshot_, std::nullopt);
  if (must_ask) return left;
  return is_idle ? watch::Snapshot() : inspect_sets(now);
}

watch::Snapshot Engine::inspect_sets(Clock::time_point now) {
  watch::Snapshot snapshot;
  for (const std::shared_ptr<ProcessSet>& set : sets_) set->inspect(now, snapshot);
  messenger_.inspect(now, snapshot);
  return snapshot;
}

void Engine::record_unfinished(const std::string& error) {
  const std::unique_lock driving(drive_mutex_, std::try_to_lock);
  if (!driving) return;
  Operations unfinished = messenger_.unfinished();
  for (const std::shared_ptr<ProcessSet>& set : sets_) {
    std::ranges::copy(set->unfinished(), std::back_inserter(unfinished));
  }
  for (const std::shared_ptr<Operation>& operation : unfinished) {
    recorder_.end(*operation, error);
    operation->timing.reset();
  }
}

void Engine::abort(const Departure& verdict) {
  std::unique_lock driving(drive_mutex_, std::try_to_lock);
  if (!driving) return gpus_->releaser.release_all();  // The poll may be stuck behind a stream.
  if (std::exchange(aborted_, true)) return;
  leave(verdict);
  Operations finished;
  const auto reason = std::make_exception_ptr(DepartureError(verdict));
  for (const std::shared_ptr<ProcessSet>& set : sets_) close_set(*set, reason, finished);
  driving.unlock();
  complete(finished);
}

void Engine::leave(const Departure& departure) {
  watchdog_.say_goodbye();
  transport_->leave(departure);
}

void Engine::shutdown(std::optional<std::string_view> failure) {
  if (in_forked_child()) return;
  std::call_once(stopped_, [&] {
    if (!failure) {
      for (const std::shared_ptr<ProcessSet>& set : sets()) set->await_devices();
    }
    if (config_.summary) reporter_.report_summary(recorder_.summary());
    // The events are gathered before a failure is reported, upon which the launcher ends the ranks.
    // Rank 0 writes its own afterwards, so that no disk can delay that for long.
    const std::shared_ptr<watch::TraceFile> trace = timeline_.finish(failure.has_value());
    const Departure departure =
        failure ? reporter_.report_failure(*failure) : reporter_.departure();
    watchdog_.stop();
    stopping_ = true;
    {
      const std::scoped_lock lock(idle_mutex_);
    }
    work_available_.notify_one();
    transport_->wake();
    progress_thread_.join();

    Operations finished;
    {
      const std::scoped_lock driving(drive_mutex_);
      leave(departure);
      const auto reason = std::make_exception_ptr(ShutdownError("this rank has shut down"));
      for (const std::shared_ptr<ProcessSet>& set : sets_) close_set(*set, reason, finished);
    }
    complete(finished);
  });
}

}  // namespace roundel

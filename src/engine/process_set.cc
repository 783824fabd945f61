#include "engine/process_set.h"

#include <algorithm>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/ranks.h"
#include "core/spin.h"
#include "engine/gpu_executor.h"
#include "engine/watch/backlog.h"
#include "engine/watch/stall_detector.h"
#include "roundel/errors.h"

namespace roundel {
namespace {

bool holds_name(const Operation& operation) {
  return !operation.declined && !operation.shadowed && !operation.request.name.empty();
}

/// Notes the point in its CUDA stream after which an operation may run.
void mark_submission(Operation& operation) {
  const Request& request = operation.request;
  if (!request.cuda || operation.inputs_ready) return;
  try {
    operation.inputs_ready = std::make_shared<cuda::Event>(*request.cuda);
  } catch (const Error& error) {
    operation.announcement = announce_declined(request.collective, request.name, error.what());
  }
}

bool can_fuse(const Match& first, const Match& second) {
  const bool on_gpus = GpuExecutor::is_needed(first);
  if (on_gpus != GpuExecutor::is_needed(second)) return false;
  return !on_gpus || GpuExecutor::can_fuse(first, second);
}

}  // namespace

ProcessSet::Connection::Connection(std::unique_ptr<Channel> opened, const Membership& membership,
                                   std::size_t staging_bytes)
    : channel(std::move(opened)),
      matcher(membership.size(), membership.self),
      executor(*channel, membership, staging_bytes),
      shortcut(membership) {}

ProcessSet::Connection::~Connection() = default;

ProcessSet::ProcessSet(int id, std::vector<int> ranks, int rank, std::unique_ptr<Channel> channel,
                       std::size_t staging_bytes)
    : id_(id), rank_(rank), membership_{std::move(ranks)}, inbox_(membership_.size()) {
  membership_.self = membership_.member_of(rank);
  if (!channel) return;
  membership_.eager_bytes = channel->eager_bytes();
  connection_ = std::make_unique<Connection>(std::move(channel), membership_, staging_bytes);
}

const Membership& ProcessSet::membership() const {
  if (!included()) {
    throw UsageError(fmt::format("rank {} is not in process set {}, which has the ranks {}", rank_,
                                 id_, ranks()));
  }
  return membership_;
}

bool ProcessSet::enqueue(std::shared_ptr<Operation> operation) {
  mark_submission(*operation);
  const Request& request = operation->request;
  const std::scoped_lock lock(mutex_);
  if (closed_) std::rethrow_exception(blame(closed_, request));
  if (holds_name(*operation) && !names_.insert(request.name).second) return false;
  submitted_.push_back(std::move(operation));
  has_submissions_ = true;
  return true;
}

std::exception_ptr ProcessSet::closure() const {
  const std::scoped_lock lock(mutex_);
  return closed_;
}

void ProcessSet::await_devices() const {
  if (!has_gpu_work_) return;
  const auto deadline = std::chrono::steady_clock::now() + config_->start_timeout;
  while (has_gpu_work_ && std::chrono::steady_clock::now() < deadline) {
    wake_();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void ProcessSet::take_submissions() {
  const std::scoped_lock lock(mutex_);
  has_submissions_.store(false, std::memory_order_relaxed);
  for (std::shared_ptr<Operation>& operation : submitted_) {
    unannounced_.push_back(operation.get());
    track(std::move(operation));
  }
  submitted_.clear();
}

void ProcessSet::track(std::shared_ptr<Operation> operation) {
  operation->slot = unfinished_.size();
  unfinished_.push_back(std::move(operation));
}

ProcessSet::Outcome ProcessSet::try_shortcut(const Request& request, Result& result,
                                             std::chrono::nanoseconds patience) {
  using Clock = std::chrono::steady_clock;
  if (!connection_ || expiry_ || has_submissions_ || !unfinished_.empty() || connection_->round ||
      replicas_.has_reports() || !connection_->matcher.idle() ||
      !connection_->shortcut.begin(request, outbox_)) {
    return Outcome::kNotTried;
  }
  Task& exchange = connection_->exchange = connection_->channel->exchange(outbox_, inbox_);
  try {
    // By the clock, since one poll of a network can take long, and the watchdog sees none of this.
    for (std::optional<Clock::time_point> limit; !exchange.poll(); relax_processor()) {
      const Clock::time_point now = Clock::now();
      if (!limit) limit = now + patience;
      if (now >= *limit) return Outcome::kAnnounced;
    }
  } catch (...) {
    return Outcome::kAnnounced;  // The round will meet the same error, and deal with it.
  }
  if (!connection_->shortcut.finish(request, inbox_, result)) return Outcome::kAnnounced;
  ++matches_;
  return Outcome::kFinished;
}

void ProcessSet::adopt(std::shared_ptr<Operation> operation) {
  if (holds_name(*operation)) {
    const std::scoped_lock lock(mutex_);
    names_.insert(operation->request.name);
  }
  announcing_.assign(1, operation.get());
  track(std::move(operation));
  connection_->round = run_round(*connection_);
}

void ProcessSet::write_announcements() {
  outbox_.clear();
  announcing_.clear();
  for (; !unannounced_.empty() && !joining_; unannounced_.pop_front()) {
    Operation* operation = unannounced_.front();
    outbox_ += operation->announcement;
    announcing_.push_back(operation);
    joining_ = operation->is_join();
  }
}

bool ProcessSet::advance(Operations& finished) {
  if (!connection_) return false;
  if (expiry_) throw DepartureError(*expiry_);
  if (has_submissions_) take_submissions();
  const std::uint64_t before = connection_->channel->activity();
  if (connection_->gpus) watch_gpu_work();
  if (!connection_->round && !unfinished_.empty()) {
    write_announcements();
    if (!announcing_.empty() || connection_->channel->exchange_wanted()) {
      replicas_.send(outbox_);
      connection_->exchange = connection_->channel->exchange(outbox_, inbox_);
      connection_->round = run_round(*connection_);
    }
  }
  if (!connection_->round && finished_.empty()) return false;

  const bool round_over = connection_->round && connection_->round.poll();
  if (round_over) connection_->round = {};
  const bool advanced =
      round_over || !finished_.empty() || connection_->channel->activity() != before;
  std::ranges::move(finished_, std::back_inserter(finished));
  finished_.clear();
  return advanced;
}

Task ProcessSet::run_round(Connection& connection) {
  co_await Until([&connection] { return connection.exchange.poll(); });
  ready_.clear();
  replicas_.receive(inbox_, ranks(), connection.matcher);
  connection.matcher.add_round(inbox_, announcing_, ready_);
  replicas_.follow(ready_);
  matches_ += ready_.size();

  // Operations end in the order of their matches, so a barrier ends after all that preceded it.
  for (std::size_t next = 0; next < ready_.size();) {
    const std::size_t end = plan_batch(connection.executor, next);
    if (!batch_.empty()) co_await transfer_batch(connection);
    for (; next < end; ++next) {
      if (ready_[next].own != nullptr) conclude(*ready_[next].own);
    }
    // Lets those operations be handed back before another, perhaps long, transfer begins.
    if (next < ready_.size() && !finished_.empty()) co_await next_poll();
  }
}

std::size_t ProcessSet::plan_batch(Executor& executor, std::size_t begin) {
  batch_.clear();
  for (std::size_t index = begin; index < ready_.size(); ++index) {
    const Match& match = ready_[index];
    if (match.own != nullptr && match.own->timing) {
      match.own->timing->agreed = std::chrono::steady_clock::now();
    }
    if (executor.settle(match)) continue;
    const bool fuses = Executor::can_fuse(match);
    if (!batch_.empty() && !(fuses && can_fuse(*batch_.front(), match))) return index;
    batch_.push_back(&match);
    if (match.own != nullptr) match.own->transferring.store(true, std::memory_order_relaxed);
    if (!fuses) return index + 1;
  }
  return ready_.size();
}

Task ProcessSet::transfer_batch(Connection& connection) {
  if (!GpuExecutor::is_needed(*batch_.front())) return connection.executor.transfer(batch_);
  if (!connection.gpus) {
    connection.gpus = std::make_unique<GpuExecutor>(id_, *connection.channel, connection.executor,
                                                    membership_, *config_, *shared_, wake_);
  }
  return connection.gpus->transfer(batch_);
}

void ProcessSet::conclude(Operation& operation) {
  // What this rank has launched while it stood in for others must be watched as well.
  if (connection_->gpus && operation.is_join()) operation.gpu_work = connection_->gpus->launched();
  if (!operation.gpu_work) return finish(operation);

  has_gpu_work_ = true;
  if (operation.request.on_done) return on_gpu_.push_back(&operation);
  auto shadow = std::make_shared<Operation>();
  shadow->request = {.collective = operation.request.collective, .name = operation.request.name};
  shadow->gpu_work = operation.gpu_work;
  shadow->timing = operation.timing;
  shadow->slot = operation.slot;
  shadow->shadowed = std::exchange(unfinished_[operation.slot], shadow);
  on_gpu_.push_back(shadow.get());
  release_claims(operation);
  operation.request.allocate = nullptr;
  operation.done = true;
  wake_();
}

void ProcessSet::watch_gpu_work() {
  if (unfinished_.empty()) return;
  // The check comes second, since work also runs to its end when a peer has given up on it.
  const auto has_run = [](const Operation* operation) { return operation->gpu_work->has_run(); };
  auto ended = std::ranges::find_if_not(on_gpu_, has_run) - on_gpu_.begin();
  connection_->gpus->check();
  for (; ended > 0; --ended, on_gpu_.pop_front()) finish(*on_gpu_.front());
  has_gpu_work_ = !on_gpu_.empty();
  // Nobody waits for a shadow, so the engine's own occasional poll will do for those.
  const auto is_awaited = [](const Operation* operation) { return !operation->shadowed; };
  if (std::ranges::any_of(on_gpu_, is_awaited)) connection_->gpus->poll_soon();
}

void ProcessSet::abort_gpu_work(const std::exception_ptr& reason) {
  GpuExecutor& gpus = *connection_->gpus;
  const bool drained = gpus.wind_down();
  try {
    watch_gpu_work();
  } catch (const Error& error) {
    Log(*config_).write(LogLevel::kDebug, error.what());
  }
  for (const Operation* operation : on_gpu_) operation->gpu_work->aborted = true;
  if (!on_gpu_.empty()) {
    const Request& request = on_gpu_.front()->request;
    Log(*config_).write(
        LogLevel::kError,
        fmt::format("{} was aborted on the GPU, so its outputs are not valid: {}",
                    describe(request.collective, request.name), message_of(reason)));
  }
  on_gpu_.clear();
  if (!drained) shared_->communicators.abort_all(message_of(reason));
  try {
    // An operation that was being launched may have conversions queued, which use its buffers.
    const std::shared_ptr<GpuWork> rest = gpus.launched();
    for (const auto& operation : unfinished_) {
      if (operation->transferring && !operation->gpu_work) operation->gpu_work = rest;
    }
  } catch (const Error& error) {
    Log(*config_).write(LogLevel::kDebug, error.what());
  }
}

void ProcessSet::release_claims(const Operation& operation) {
  if (operation.is_join()) joining_ = false;
  if (holds_name(operation)) {
    const std::scoped_lock lock(mutex_);
    names_.erase(operation.request.name);
  }
}

void ProcessSet::finish(Operation& operation) {
  release_claims(operation);
  unfinished_.back()->slot = operation.slot;
  std::swap(unfinished_[operation.slot], unfinished_.back());
  finished_.push_back(std::move(unfinished_.back()));
  unfinished_.pop_back();
}

void ProcessSet::leave(const Departure& departure) {
  if (connection_) connection_->channel->leave(departure);
}

void ProcessSet::close(const std::exception_ptr& reason, Operations& finished) {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = reason;
    names_.clear();
  }
  take_submissions();
  if (connection_ && connection_->gpus) abort_gpu_work(reason);
  connection_.reset();
  has_gpu_work_ = false;
  unannounced_.clear();
  for (const auto& operation : unfinished_) operation->error = blame(reason, operation->request);
  std::ranges::move(finished_, std::back_inserter(finished));
  std::ranges::move(unfinished_, std::back_inserter(finished));
  finished_.clear();
  unfinished_.clear();
}

void ProcessSet::inspect(Operation::Time now, watch::Snapshot& snapshot) {
  if (!connection_) return;
  if (has_submissions_) take_submissions();
  // A join that an open round holds back is as good as announced.
  const bool joined = joining_ || std::ranges::any_of(unannounced_, &Operation::is_join);
  watch::Backlog backlog{.set = id_, .matches = matches_, .joined = joined};
  if (is_members_own() && !unfinished_.empty()) backlog.ranks = ranks();
  watch::add_backlog(std::move(backlog), unfinished_, now, snapshot);
  for (const std::shared_ptr<Operation>& operation : unfinished_) {
    if (operation->declined || operation->transferring || operation->gpu_work) continue;
    expire_if_late(operation->request, now - operation->waiting_since.value_or(now), snapshot);
  }
}

void ProcessSet::expire_if_late(const Request& request, std::chrono::nanoseconds waited,
                                watch::Snapshot& snapshot) {
  // A longer one is a last resort, such as PyTorch's default, and no part of the program's plan.
  constexpr std::chrono::minutes kLongestPlanned(5);
  const std::chrono::milliseconds timeout = timeout_;
  if (!connection_ || timeout.count() == 0) return;
  snapshot.times_out = snapshot.times_out || timeout <= kLongestPlanned;
  if (expiry_ || waited < timeout) return;
  std::vector<int> missing;
  if (!is_send_or_receive(request.collective)) {
    for (const std::size_t member : connection_->channel->absentees()) {
      missing.push_back(ranks()[member]);
    }
  }
  std::string reason =
      fmt::format("{} reached the group's timeout of {} s in {}", name_rank(*config_, rank_),
                  std::chrono::duration<double>(timeout).count(), describe(request));
  if (!missing.empty()) reason += fmt::format(". Missing ranks: {}", watch::list_ranks(missing));
  expiry_ = {rank_, std::move(reason), Departure::Cause::kLeftSet};
  wake_();
}

}  // namespace roundel

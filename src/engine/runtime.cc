#include "roundel/runtime.h"

#include <algorithm>
#include <mutex>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/config.h"
#include "core/launchers.h"
#include "core/report.h"
#include "engine/engine.h"
#include "engine/group_making.h"
#include "roundel/errors.h"
#include "transport/connect.h"
#include "transport/mpi/session.h"

namespace roundel {
namespace {

/// The launcher is told, so that it can end the wait for a rank that has exited without `init`.
std::unique_ptr<Transport> connect_and_report(Config& config) {
  const bool needs_all = config.members.empty() && config.placement.size > 1;
  const auto report = [&, rank = config.placement.rank](Report::Kind kind) {
    if (needs_all) send_report(config.report_socket, {.kind = kind, .rank = rank});
  };
  report(Report::Kind::kStarting);
  try {
    std::unique_ptr<Transport> transport = connect(config);
    report(Report::Kind::kStarted);
    return transport;
  } catch (...) {
    report(Report::Kind::kStarted);
    throw;
  }
}

std::shared_ptr<Engine> start_engine(Config config) {
  if (config.placement.size == kSizeFromMpi && provides_mpi(config.launcher)) {
    config.placement.size = mpi::start(config);
  }
  validate(config);
  std::unique_ptr<Transport> transport = connect_and_report(config);
  if (config.placement.rank == 0 && !config.idle_settings.empty()) {
    Log(config).write(
        LogLevel::kWarning,
        fmt::format("{} {} no effect in Roundel", fmt::join(config.idle_settings, ", "),
                    config.idle_settings.size() > 1 ? "have" : "has"));
  }
  auto engine = std::make_shared<Engine>(std::move(config), std::move(transport));
  if (std::ranges::max(engine->config().hosts) > 0) {
    mpi::before_end([weak = std::weak_ptr(engine)] {
      if (const std::shared_ptr<Engine> running = weak.lock()) running->shutdown();
    });
  }
  if (const Config& settings = engine->config(); !settings.timeline.empty()) {
    // Each of several jobs under one launcher has a rank 0.
    const int first = settings.members.empty() ? 0 : settings.members.front();
    try {
      engine->timeline().start(
          first == 0 ? settings.timeline : fmt::format("{}.{}", settings.timeline, first),
          settings.timeline_marks_cycles);
    } catch (const UsageError& error) {
      engine->shutdown(error.what());
      throw;
    }
  }
  return engine;
}

constexpr std::string_view kChangeOfSets = "roundel.process_sets";

/// Throws MismatchError on every rank unless all describe the same change.
void agree_on(const Group& world, const std::string& change) {
  const std::array length{static_cast<std::int64_t>(change.size())};
  const Result gathered =
      world.allgather({view(length), view(change)}, {.name = std::string(kChangeOfSets)});
  const std::span<const char> text = gathered.outputs[1].values<const char>();
  std::string_view rest(text.data(), text.size());
  std::vector<std::string_view> changes;
  for (const std::int64_t bytes : gathered.outputs[0].values<std::int64_t>()) {
    changes.push_back(rest.substr(0, bytes));
    rest.remove_prefix(bytes);
    if (changes.back() == changes.front()) continue;
    throw MismatchError(fmt::format("the ranks disagree on process sets: rank 0 {}, rank {} {}",
                                    changes.front(), changes.size() - 1, changes.back()));
  }
}

/// Never destroyed: framework threads may still use it while the process exits.
struct ProcessWide {
  static ProcessWide& get() {
    static auto* const kState = new ProcessWide;
    return *kState;
  }

  std::shared_ptr<Runtime> load() {
    const std::scoped_lock lock(pointer_mutex);
    return runtime;
  }
  std::shared_ptr<Runtime> exchange(std::shared_ptr<Runtime> replacement) {
    const std::scoped_lock lock(pointer_mutex);
    return std::exchange(runtime, std::move(replacement));
  }

  /// Held throughout `init` and `shutdown`, which may take long.
  std::mutex lifecycle_mutex;
  std::mutex pointer_mutex;
  std::shared_ptr<Runtime> runtime;
};

}  // namespace

Runtime::Runtime(const Config& config) : Runtime(start_engine(config)) {}

Runtime::Runtime(std::shared_ptr<Engine> engine)
    : engine_(std::move(engine)), world_(engine_, engine_->find_set(0)) {}

Runtime::~Runtime() { shutdown(); }

const Placement& Runtime::placement() const { return engine_->config().placement; }

const Config& Runtime::config() const { return engine_->config(); }

int Runtime::count_hosts(const Group& group) const {
  if (config().hosts.empty()) return 1;
  std::set<int> hosts;
  for (const int rank : group.ranks()) hosts.insert(config().hosts.at(rank));
  return static_cast<int>(hosts.size());
}

std::optional<Group> Runtime::find_process_set(int id) const {
  if (id == 0) return world_;
  std::shared_ptr<ProcessSet> set = engine_->find_set(id);
  if (!set) return std::nullopt;
  return Group(engine_, std::move(set));
}

// Both changes are agreed on before they are checked, so that every rank gets the same verdict.

Group Runtime::add_process_set(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  agree_on(world_, fmt::format("adds {}", ranks));
  require_valid_ranks(ranks, world_.size());
  for (const std::shared_ptr<ProcessSet>& set : engine_->sets()) {
    if (set->ranks() != ranks || set->is_members_own()) continue;
    throw UsageError(fmt::format("the ranks {} already form process set {}", ranks, set->id()));
  }
  return {engine_, open_set_with_all(*engine_, world_, std::move(ranks))};
}

Group Runtime::make_group(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  require_valid_ranks(ranks, world_.size());
  return {engine_, open_set_among_members(*engine_, world_, std::move(ranks))};
}

void Runtime::remove_process_set(const Group& group) {
  agree_on(world_, fmt::format("removes set {}", group.id()));
  if (group.id() == 0) throw UsageError("the set of all ranks cannot be removed");
  const std::shared_ptr<ProcessSet> set = engine_->find_set(group.id());
  if (!set) throw UsageError(fmt::format("process set {} was removed", group.id()));
  // After the barrier no member is in the middle of a transfer that another has finished.
  if (set->included()) Group(engine_, set).run({Collective::kBarrier, std::string(kChangeOfSets)});
  engine_->remove_set(*set);
  // A rank that left now would count as lost to one that has yet to close the set.
  agree_on(world_, fmt::format("has removed set {}", group.id()));
}

void Runtime::shutdown() {
  if (engine_->in_forked_child()) {
    // The engine's threads do not exist here and its memory is the parent's, so it must never be
    // destroyed.
    static auto* const kAbandoned = new std::vector<std::shared_ptr<Engine>>;
    kAbandoned->push_back(engine_);
  }
  engine_->shutdown();
}

void Runtime::fail(std::string_view cause) { engine_->shutdown(cause); }

void Runtime::start_timeline(const std::string& path, bool mark_cycles) {
  engine_->require_own_process();
  engine_->timeline().start(path, mark_cycles);
}

void Runtime::stop_timeline() {
  if (!engine_->in_forked_child()) engine_->timeline().stop();
}

std::shared_ptr<Runtime> init() {
  std::shared_ptr<Runtime> running = ProcessWide::get().load();
  return running ? running : init(Config::from_environment());
}

std::shared_ptr<Runtime> init(const Config& config) {
  ProcessWide& state = ProcessWide::get();
  const std::scoped_lock lock(state.lifecycle_mutex);
  if (!state.load()) state.exchange(std::make_shared<Runtime>(config));
  return state.load();
}

void shutdown() {
  ProcessWide& state = ProcessWide::get();
  const std::scoped_lock lock(state.lifecycle_mutex);
  if (const std::shared_ptr<Runtime> runtime = state.exchange(nullptr)) runtime->shutdown();
}

void fail(std::string_view cause) {
  if (const std::shared_ptr<Runtime> runtime = ProcessWide::get().load()) {
    return runtime->fail(cause);
  }
  try {
    const Config config = Config::from_environment();
    send_report(
        config.report_socket,
        {.kind = Report::Kind::kFailed, .rank = config.placement.rank, .text = std::string(cause)});
  } catch (const UsageError&) {
    return;  // The settings are the cause, and the launcher has the exit status.
  }
}

bool is_initialized() { return ProcessWide::get().load() != nullptr; }

std::shared_ptr<Runtime> current_runtime() {
  std::shared_ptr<Runtime> runtime = ProcessWide::get().load();
  if (!runtime) throw NotInitializedError("Roundel has not been initialized; call init() first");
  return runtime;
}

void load_mpi(const Config& config) { mpi::load(config); }

void start_mpi(const Config& config) { mpi::start(config); }

void leave_mpi() { mpi::stop_threads(); }

bool mpi_threads_supported(const Config& config) { return mpi::threads_supported(config); }

std::string_view version() { return ROUNDEL_VERSION; }

}  // namespace roundel

#include "launch/elastic/supervisor.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "core/config.h"
#include "core/ranks.h"
#include "core/settings.h"
#include "launch/elastic/children.h"
#include "launch/elastic/host_pool.h"
#include "launch/elastic/keepers.h"
#include "launch/elastic/restart_policy.h"
#include "launch/local/rank_environment.h"
#include "launch/mpirun/slurm.h"
#include "launch/network.h"
#include "launch/signals.h"
#include "os/background_writer.h"
#include "roundel/errors.h"
#include "state/folders.h"

namespace roundel::launch::elastic {
namespace {

namespace fs = std::filesystem;
using Variables = Environment::Variables;

/// The same in every run, so that a program can tell its job's files from an earlier job's.
constexpr const char* kLaunchVariable = "ROUNDEL_LAUNCH_ID";
constexpr const char* kResizesVariable = "HOROVOD_ELASTIC";

constexpr std::chrono::milliseconds kTick{200};
constexpr std::chrono::seconds kDefaultTimeout{600};
/// For the keepers to remove their folders, and then for all else to end.
constexpr std::chrono::seconds kTimeToRemove{20};
constexpr std::chrono::seconds kTimeToEnd{2};
constexpr std::array kInterrupts{SIGINT, SIGTERM, SIGHUP, SIGQUIT};

std::string new_job(const Environment& environment) {
  const auto folder = environment.get("TMPDIR");
  return fs::absolute(folder ? folder->value : "/tmp") /
         ("roundel-state-" + random_token().substr(0, 16));
}

/// A job that an elastic rank starts is a new one: it must not resume from that rank's commits, or
/// store over them. A state folder that the rank has chosen for it stays. So do the launch's id and
/// count of restarts, by which a trainer that starts its own ranks knows to resume.
Environment without_outer_job(const Environment& environment) {
  const auto outer = environment.get(state::kJobVariable);
  if (!outer) return environment;
  Variables variables = environment.variables();
  variables.erase(state::kJobVariable);
  variables.erase(kResizesVariable);
  if (const auto folder = environment.get(state::kStateFolderVariable);
      folder && state::sees_claim(folder->value, outer->value)) {
    variables.erase(state::kStateFolderVariable);
  }
  return Environment(std::move(variables));
}

/// What the rank at fault brought on itself, as opposed to a kill, a freeze or a bad host.
std::string own_error(const Outcome& outcome) {
  if (!outcome.culprit) return "";
  const int code = outcome.culprit->exit_code;
  return code == 0 || code == 128 + SIGKILL || code == 128 + SIGTERM ? "" : outcome.culprit->cause;
}

class ElasticSupervisor {
 public:
  ElasticSupervisor(const SignalQueue& signals, Job job, const Options& options,
                    const HostPool::Settings& settings, const Environment& environment)
      : signals_(signals),
        job_(std::move(job)),
        options_(options),
        environment_(environment),
        name_(new_job(environment)),
        children_(environment_with(ssh_agent_variables(job_.mpi.ssh), environment)),
        keepers_(children_, name_, environment, settings.start_timeout),
        pool_(children_, keepers_, options, settings,
              [this](const std::function<bool()>& done) { return wait_unless_stopped(done); }),
        policy_(options.max_restarts, options.reset_limit) {
    if (job_.dry_run) return;
    job_.settings[state::kJobVariable] = name_;
    job_.settings[kLaunchVariable] = name_.substr(name_.rfind('-') + 1);
    if (options.state_folder.empty()) return;
    claim_ = state::claim_state_folder(options.state_folder, name_);
    job_.settings[state::kStateFolderVariable] = options.state_folder;
  }
  ElasticSupervisor(const ElasticSupervisor&) = delete;
  ElasticSupervisor& operator=(const ElasticSupervisor&) = delete;

  ~ElasticSupervisor() {
    pool_.stop_discovery();
    if (run_) run_->signal(SIGKILL);
    const auto leaving = keepers_.dismiss(Clock::now());
    linger(kTimeToRemove, [&] {
      return std::ranges::all_of(leaving,
                                 [](const auto& child) { return child->status.has_value(); });
    });
    linger(kTimeToEnd, [&] { return !children_.reap(); });
    if (children_.reap()) ProcessTree::signal_all(SIGKILL);
    if (claim_.is_open()) state::remove_unfinished(options_.state_folder);
  }

  ExitStatus run() {
    while (const auto plan = pool_.next_plan()) {
      if (policy_.restarts() > 0) {
        say(fmt::format("restart {}, with {}", policy_.restarts(), describe(*plan)));
      }
      const state::CommitId before = newest();
      const Outcome outcome = run_once(*plan);
      if (outcome.interrupt != 0 || job_.dry_run) return outcome.status;
      if (outcome.status == kSuccess && !has_asked_) return kSuccess;
      keepers_.ask(policy_.restarts(), false, Clock::now());
      if (!wait_unless_stopped([&] { return keepers_.have_answered(Clock::now()); })) break;
      if (const auto status = final_status(outcome, *plan, newest() > before)) return *status;
    }
    say(fmt::format("the job was stopped by {}", signal_name(interrupt_)));
    return kFailure;
  }

 private:
  Outcome run_once(const Plan& plan) {
    const Job job = job_for(plan);
    has_asked_ = false;
    keepers_.ask(policy_.restarts(), false, Clock::now());
    const Transcript report;
    run_ = children_.fork([&] { return write_all(report.descriptor(), run_here(job)) ? 1 : 0; });
    for (bool is_asking = false; !run_->status; handle_events()) {
      if (wants_resize(plan) == is_asking) continue;
      is_asking = !is_asking;
      has_asked_ = true;
      say(is_asking ? "the hosts have changed, which takes effect at the next commit"
                    : "the hosts are as before");
      keepers_.ask(policy_.restarts(), is_asking, Clock::now());
    }
    if (const auto outcome = decode_outcome(report.text())) return *outcome;
    if (interrupt_ == 0) say(fmt::format("the run's launcher ended with status {}", *run_->status));
    return {.status = kFailure};
  }

  /// In the process that is forked for a run.
  std::string run_here(const Job& job) {
    keepers_.forget();
    sigset_t interrupts;
    sigemptyset(&interrupts);
    for (const int signal : kInterrupts) sigaddset(&interrupts, signal);
    pthread_sigmask(SIG_UNBLOCK, &interrupts, nullptr);
    try {
      return encode_outcome(launch::run(job, environment_));
    } catch (const std::exception& error) {
      return encode_outcome({.status = report_error(error), .error = error.what()});
    }
  }

  [[nodiscard]] Job job_for(const Plan& plan) const {
    Job job = job_;
    if (options_.resizes()) {
      job.hosts = {.hosts = plan, .source = "the job"};
      job.ranks = count_slots(plan);
      job.ranks_per_host = 0;
      job.settings[kResizesVariable] = "1";
      job.output.quiet_status = state::kHandOverStatus;
    }
    if (!job.dry_run) job.settings[state::kRestartsVariable] = std::to_string(policy_.restarts());
    if (policy_.restarts() == 0) return job;
    job.output.append = true;
    if (!job.results.empty()) {
      for (const auto& stale : fs::directory_iterator(job.results)) fs::remove(stale);
    }
    return job;
  }

  [[nodiscard]] bool wants_resize(const Plan& plan) const {
    if (!options_.resizes() || job_.dry_run) return false;
    return pool_.has_shrunk(plan) || (pool_.has_grown(plan) && !policy_.has_reached_reset_limit());
  }

  /// Returns the job's status, unless it is to run again.
  std::optional<ExitStatus> final_status(const Outcome& outcome, const Plan& plan,
                                         bool stored_commit) {
    const auto answers = keepers_.answers(Clock::now());
    const auto any_host_says = [&](bool Answer::* news) {
      return std::ranges::any_of(answers, [&](const auto& entry) { return entry.second.*news; });
    };
    const int code = outcome.culprit ? outcome.culprit->exit_code : 0;
    // The mark tells even if a wrapper hides the status, and the status even on a full disk.
    if (has_asked_ && (any_host_says(&Answer::handed_over) || code == state::kHandOverStatus)) {
      if (const auto refusal = policy_.after_hand_over())
        throw Error("not restarting: " + *refusal);
      return std::nullopt;
    }
    if (outcome.status == kSuccess) return kSuccess;

    const bool has_bad_hosts = !outcome.unusable_hosts.empty();
    const bool never_started =
        has_bad_hosts && policy_.restarts() == 0 &&
        (!options_.resizes() || outcome.unusable_hosts.size() == plan.size());
    if (never_started || code == kBadUsage || (outcome.status == kBadUsage && !has_bad_hosts) ||
        any_host_says(&Answer::refused)) {
      if (!outcome.culprit) leave_error(job_, outcome.error);
      return outcome.status;
    }

    Words suspects = pool_.lost_hosts(plan);
    const Setback setback{
        .lost_host = !suspects.empty(),
        .stored_commit = stored_commit,
        .error = own_error(outcome),
    };
    for (const std::string& host : suspects) {
      say(fmt::format("host {} is lost: {}", host, keepers_.trouble(host)));
    }
    if (const auto refusal = policy_.after_failure(setback)) return give_up(outcome, *refusal);
    if (has_bad_hosts) suspects = outcome.unusable_hosts;
    if (suspects.empty() && outcome.culprit) suspects = {outcome.culprit->host};
    for (const std::string& host : suspects) pool_.ban(host);
    return std::nullopt;
  }

  static ExitStatus give_up(const Outcome& outcome, const std::string& reason) {
    if (!outcome.culprit) throw Error("not restarting: " + reason);
    const Culprit& culprit = *outcome.culprit;
    say(fmt::format("not restarting: {}. The last to fail was rank {} on {}: {}", reason,
                    culprit.rank, culprit.host, culprit.cause));
    return kFailure;
  }

  [[nodiscard]] state::CommitId newest() const {
    if (!options_.state_folder.empty()) return state::newest_commit(options_.state_folder);
    state::CommitId found;
    for (const auto& [host, answer] : keepers_.answers(Clock::now())) {
      found = std::max(found, answer.newest);
    }
    return found;
  }

  bool wait_unless_stopped(const std::function<bool()>& done) {
    take_events();
    while (interrupt_ == 0 && !done()) handle_events();
    return interrupt_ == 0;
  }

  void handle_events() {
    std::vector<pollfd> entries{{.fd = signals_.descriptor(), .events = POLLIN, .revents = 0}};
    keepers_.add_poll_entries(entries);
    poll(entries.data(), entries.size(), static_cast<int>(kTick.count()));
    take_events();
  }

  void take_events() {
    while (const auto info = signals_.take()) {
      int signal = static_cast<int>(info->ssi_signo);
      if (signal == SIGCHLD) continue;
      if (signal == kOrphanedSignal) signal = SIGKILL;
      if (signal == SIGKILL || std::ranges::count(kInterrupts, signal) > 0) interrupt_ = signal;
      if (run_) run_->signal(signal);
    }
    children_.reap();
    pool_.advance(Clock::now());
  }

  void linger(Clock::duration patience, const std::function<bool()>& done) {
    const auto deadline = Clock::now() + patience;
    for (children_.reap(); !done() && Clock::now() < deadline; children_.reap())
      poll(nullptr, 0, 2);
  }

  const SignalQueue& signals_;
  Job job_;
  const Options& options_;
  const Environment& environment_;
  std::string name_;
  FileDescriptor claim_;
  Children children_;
  Keepers keepers_;
  HostPool pool_;
  RestartPolicy policy_;
  std::shared_ptr<const Child> run_;
  /// Whether the current run has been asked to hand over.
  bool has_asked_ = false;
  int interrupt_ = 0;
};

void check_order(const char* lower_flag, std::optional<int> lower, const char* upper_flag,
                 std::optional<int> upper) {
  if (!lower || !upper || *lower <= *upper) return;
  throw UsageError(
      fmt::format("{} {} is above {} {}; change one", lower_flag, *lower, upper_flag, *upper));
}

/// Also fills in the job's number of ranks.
std::vector<Host> given_hosts(Job& job, const Options& options, const Environment& environment) {
  if (job.ranks == 0 && job.ranks_per_host == 0 && !in_slurm_allocation(environment)) {
    job.ranks = options.min_ranks.value_or(0);
  }
  if (!options.discovery_script.empty()) {
    if (job.ranks == 0) job.ranks = options.min_ranks.value_or(0);
    if (job.ranks == 0) throw UsageError("--host-discovery-script needs -np or --min-np");
    return {};
  }
  const HostList list = available_hosts(job, environment);
  const std::string own_name = own_host_name();
  const std::vector<Interface> interfaces = local_interfaces();
  const auto is_local = [&](const std::string& name) {
    return names_host(name, own_name, interfaces);
  };
  const std::vector<Host> needed = assign_ranks(list, job.ranks, is_local, own_name);
  return options.resizes() ? list.hosts : needed;
}

void mention_unused(const Options& options) {
  if (options.slots_per_host && options.discovery_script.empty()) {
    say("ignoring --slots-per-host: it is for the hosts that a discovery script lists");
  }
  if (options.cooldown && !options.resizes()) {
    say("ignoring --blacklist-cooldown-range: without --min-np or a discovery script, no host is "
        "left out");
  }
  if (options.timeout && !options.restarts()) {
    say("ignoring --elastic-timeout: this job does not restart");
  }
}

}  // namespace

void leave_error(const Job& job, std::string_view message) {
  if (!job.results.empty()) std::ofstream(job.results / "error") << message;
}

ExitStatus run(Job job, Options options, const Environment& launchers_environment) {
  const Environment environment = without_outer_job(launchers_environment);
  if (const auto inherited = environment.get(state::kStateFolderVariable);
      inherited && options.state_folder.empty() && options.restarts()) {
    options.state_folder = inherited->value;
  }
  mention_unused(options);
  if (!options.restarts()) {
    const Outcome outcome = launch::run(job, environment);
    if (!outcome.unusable_hosts.empty()) leave_error(job, outcome.error);
    return outcome.status;
  }

  if (!options.state_folder.empty()) options.state_folder = fs::absolute(options.state_folder);
  if (!options.timeout) {
    const auto inherited = environment.setting("ELASTIC_TIMEOUT");
    options.timeout = inherited ? parse_seconds(*inherited) : kDefaultTimeout;
  }
  Variables alone = job.settings;
  alone.merge(identity_variables({}, "alone", ""));
  HostPool::Settings settings{
      .hosts = given_hosts(job, options, environment),
      .start_timeout = parse_config(environment_with(alone, environment)).start_timeout,
      .dry_run = job.dry_run,
  };
  settings.first_ranks = job.ranks;
  check_order("--min-np", options.min_ranks, "-np", job.ranks);
  check_order("-np", job.ranks, "--max-np", options.max_ranks);

  return static_cast<ExitStatus>(run_guarded([&](const SignalQueue& signals) -> int {
    try {
      return ElasticSupervisor(signals, job, options, settings, environment).run();
    } catch (const std::exception& error) {
      leave_error(job, error.what());
      return report_error(error);
    }
  }));
}

}  // namespace roundel::launch::elastic

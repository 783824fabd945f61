#include "transport/shm/rendezvous.h"

#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <optional>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/hash.h"
#include "core/log.h"
#include "roundel/errors.h"
#include "roundel/interpreter.h"
#include "transport/shared_settings.h"
#include "transport/shm/unix_socket.h"

namespace roundel::shm {
namespace {

using Clock = std::chrono::steady_clock;

/// Each rank sends this to each lower one, which answers with its own. Later protocols keep the
/// fields up to `settings.protocol`, and the size, so that they can be told apart.
struct Greeting {
  std::array<char, 256> job_id{};
  std::int32_t rank = 0;
  std::int32_t size = 0;
  SharedSettings settings;
  cpu_set_t processors{};
};

/// Here a rank is a local one, except in messages.
class Rendezvous {
 public:
  explicit Rendezvous(const Config& config)
      : config_(config),
        rank_(config.placement.local_rank),
        greetings_(config.placement.local_size) {
    for (int rank = 0; rank < config.placement.size; ++rank) {
      if (config.hosts.empty() || config.hosts[rank] == config.hosts[config.placement.rank]) {
        meeting_.ranks.push_back(rank);
      }
    }
    Greeting& own = greetings_[rank_].emplace();
    config.job_id.copy(own.job_id.data(), own.job_id.size());
    own.rank = rank_;
    own.size = config.placement.local_size;
    own.settings = SharedSettings(config);
    if (sched_getaffinity(0, sizeof own.processors, &own.processors) != 0) {
      // The machine has more processors than the mask has bits.
      for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &own.processors);
    }
    meeting_.peers.resize(greetings_.size());
    if (rank_ == 0) meeting_.memory = SharedFile::create();
  }

  Meeting run() && {
    if (greetings_.size() > 1) wait_for_all();
    cpu_set_t processors{};
    for (const std::optional<Greeting>& greeting : greetings_) {
      if (!greeting) continue;
      // Checked only once all have met, so that every rank gets the error.
      require_same_settings(own().settings, config_.placement.rank, greeting->settings,
                            meeting_.ranks[greeting->rank]);
      CPU_OR(&processors, &processors, &greeting->processors);
    }
    meeting_.processors = CPU_COUNT(&processors);
    return std::move(meeting_);
  }

 private:
  [[nodiscard]] const Greeting& own() const {
    return *greetings_[rank_];  // NOLINT(bugprone-unchecked-optional-access): set on construction.
  }

  [[nodiscard]] std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < own().size; ++rank) {
      if (!greetings_[rank]) ranks.push_back(rank);
    }
    return ranks;
  }

  void wait_for_all() {
    const PrivateDescriptor listener = listen_at(socket_name(config_.job_id, rank_));
    if (!listener.is_open()) {
      throw UsageError(fmt::format("another process is already rank {} of job {}",
                                   config_.placement.rank, quote(config_.job_id)));
    }
    const Clock::time_point deadline = Clock::now() + config_.start_timeout;
    // Nothing signals that a socket has appeared, so calls to lower ranks are repeated.
    for (int pause_ms = 1; !missing().empty(); pause_ms = std::min(2 * pause_ms, 20)) {
      if (Clock::now() > deadline) time_out();
      if (config_.interpreter) config_.interpreter->run_signal_handlers();
      call_lower_ranks();
      wait_for_traffic(listener, pause_ms);
      while (std::optional<Peer> caller = accept_same_user(listener)) {
        callers_.push_back(std::move(*caller));
      }
      for (Peer& caller : callers_) answer(caller);
      std::erase_if(callers_, [](const Peer& caller) { return !caller.socket.is_open(); });
      for (int rank = 0; rank < rank_; ++rank) read_answer(rank);
    }
  }

  [[noreturn]] void time_out() const {
    std::vector<int> ranks = missing();
    for (int& rank : ranks) rank = meeting_.ranks[rank];
    throw PeerLostError(
        ranks.front(),
        fmt::format("rank{} {} of {} did not call init() within {} s; if start-up is just slow, "
                    "raise ROUNDEL_START_TIMEOUT",
                    ranks.size() > 1 ? "s" : "", fmt::join(ranks, ", "), config_.placement.size,
                    std::chrono::duration<double>(config_.start_timeout).count()));
  }

  void call_lower_ranks() {
    for (int rank = 0; rank < rank_; ++rank) {
      if (meeting_.peers[rank].socket.is_open()) continue;
      std::optional<Peer> peer = connect_to_same_user(socket_name(config_.job_id, rank));
      if (peer && send_packet(peer->socket, std::as_bytes(std::span(&own(), 1)), -1)) {
        meeting_.peers[rank] = std::move(*peer);
      }
    }
  }

  void wait_for_traffic(const PrivateDescriptor& listener, int milliseconds) const {
    std::vector<pollfd> watched{{listener.get(), POLLIN, 0}};
    for (const Peer& caller : callers_) watched.push_back({caller.socket.get(), POLLIN, 0});
    for (const int rank : missing())
      watched.push_back({meeting_.peers[rank].socket.get(), POLLIN, 0});
    poll(watched.data(), watched.size(), milliseconds);
  }

  /// Closes the socket if the other side did, or sent anything but a greeting for this job.
  std::optional<Greeting> receive_greeting(Peer& peer, FileDescriptor& attachment) const {
    Greeting greeting;
    const Receipt receipt =
        receive_packet(peer.socket, std::as_writable_bytes(std::span(&greeting, 1)), attachment);
    if (receipt == Receipt::kWhole && greeting.job_id == own().job_id) return greeting;
    if (receipt != Receipt::kNothingYet) peer.socket.close();
    return std::nullopt;
  }

  void answer(Peer& caller) {
    FileDescriptor unused;
    const std::optional<Greeting> greeting = receive_greeting(caller, unused);
    if (!greeting) return;
    const int rank = greeting->rank;
    const bool in_range = rank > rank_ && rank < own().size;
    // A rank that is known already has shut down and started again. It keeps calling until this one
    // has done so too.
    const bool repeated = in_range && greetings_[rank];
    if (repeated || !send_packet(caller.socket, std::as_bytes(std::span(&own(), 1)),
                                 rank_ == 0 ? meeting_.memory->descriptor() : -1)) {
      return caller.socket.close();
    }
    require_same_size(*greeting);
    if (!in_range) return caller.socket.close();
    greetings_[rank] = greeting;
    meeting_.peers[rank] = std::move(caller);
  }

  void read_answer(int rank) {
    Peer& peer = meeting_.peers[rank];
    if (greetings_[rank] || !peer.socket.is_open()) return;
    FileDescriptor memory;
    const std::optional<Greeting> greeting = receive_greeting(peer, memory);
    if (!greeting) return;
    require_same_size(*greeting);
    greetings_[rank] = greeting;
    if (rank != 0) return;
    if (!memory.is_open()) {
      throw Error("cannot receive the job's shared memory; raise the limit on open files");
    }
    meeting_.memory = std::make_shared<SharedFile>(std::move(memory));
  }

  void require_same_size(const Greeting& theirs) const {
    if (theirs.size == own().size) return;
    throw MismatchError(
        fmt::format("the ranks disagree on the job's size: rank {} has {}, rank {} has {}", rank_,
                    own().size, theirs.rank, theirs.size));
  }

  const Config& config_;
  int rank_;
  std::vector<std::optional<Greeting>> greetings_;
  /// Connected, but not yet identified.
  std::vector<Peer> callers_;
  Meeting meeting_;
};

}  // namespace

Meeting meet(const Config& config) { return Rendezvous(config).run(); }

std::string socket_name(const std::string& job_id, int rank) {
  // A name holds 107 bytes, which a job id may exceed; the greeting compares it whole.
  return fmt::format("roundel-{}-{:016x}-{}", geteuid(), hash(job_id), rank);
}

}  // namespace roundel::shm

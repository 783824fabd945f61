#include "engine/gpu_executor.h"

#include <algorithm>
#include <thread>

#include <fmt/core.h>

#include "engine/gpu_transfers.h"
#include "engine/host_copy.h"
#include "engine/operands.h"
#include "transport/device/backends.h"
#include "transport/encoding.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

constexpr auto kReportInterval = 100ms;

/// Asks something of this rank's request, or while it has joined, of another member's.
template <typename Question>
bool ask_request(const Match& match, const Question& question) {
  return match.own != nullptr ? question(match.own->request)
                              : question(match.first_present().request());
}

}  // namespace

GpuExecutor::GpuExecutor(int set, Channel& channel, Executor& host, const Membership& membership,
                         const Config& config, SharedGpuState& shared, std::function<void()> wake)
    : set_(set),
      channel_(channel),
      host_(host),
      membership_(membership),
      config_(config),
      shared_(shared),
      log_(config),
      inbox_(membership.size()),
      alarm_(std::move(wake)) {}

GpuExecutor::~GpuExecutor() {
  retire(connecting_);
  for (const Clique& clique : cliques_) retire(clique.communicator);
  shared_.communicators.end_retired();
}

void GpuExecutor::retire(device::Communicator* communicator) noexcept {
  if (communicator == nullptr) return;
  shared_.releaser.forget(*communicator);
  shared_.communicators.retire(*communicator);
}

bool GpuExecutor::is_needed(const Match& match) {
  return std::ranges::any_of(match.members, [](const Announcement& member) {
    return member.gpu() != Announcement::kNoGpu;
  });
}

std::optional<GpuExecutor::Gpus> GpuExecutor::gpus_of(const Match& match) {
  Gpus gpus;
  for (const Announcement& member : match.members) {
    if (member.present() && member.gpu() < 0) return std::nullopt;
    gpus.push_back(member.gpu());
  }
  const bool needs_host = ask_request(match, [](const Request& request) {
    return reduces(request.collective) &&
           (request.op == ReduceOp::kAdasum || is_bitwise(request.op));
  });
  return needs_host ? std::nullopt : std::optional(gpus);
}

bool GpuExecutor::can_fuse(const Match& first, const Match& second) {
  const std::optional<Gpus> gpus = gpus_of(first);
  return gpus && gpus == gpus_of(second);
}

device::Communicator* GpuExecutor::find_communicator(const Gpus& gpus) const {
  // A member that has joined takes part with whichever GPU it has used with the others' before.
  const auto fits = [](int wanted, int has) {
    return wanted == Announcement::kNoGpu || wanted == has;
  };
  const auto found = std::ranges::find_if(cliques_, [&](const Clique& clique) {
    return clique.communicator != nullptr && std::ranges::equal(gpus, clique.gpus, fits);
  });
  return found == cliques_.end() ? nullptr : found->communicator;
}

Task GpuExecutor::transfer(std::span<const Match* const> batch) {
  const std::optional<Gpus> gpus = gpus_of(*batch.front());
  if (gpus && std::ranges::count(*gpus, Announcement::kNoGpu) == 0 &&
      std::ranges::count(cliques_, *gpus, &Clique::gpus) == 0) {
    co_await connect(*gpus);
  }
  device::Communicator* communicator = gpus ? find_communicator(*gpus) : nullptr;
  launchable_.clear();
  for (const Match* match : batch) {
    const auto fits = [&](const Request& each) { return can_run(communicator->backend(), each); };
    if (communicator != nullptr && ask_request(*match, fits)) {
      launchable_.push_back(match);
    } else {
      co_await stage(*match);
    }
  }
  if (communicator != nullptr && !launchable_.empty()) co_await launch(*communicator, launchable_);
}

std::string GpuExecutor::write_introduction(const device::Backend& backend, int gpu) {
  std::string fault;
  std::string introduction;
  try {
    connecting_ =
        &shared_.communicators.add(backend, config_, {gpu, membership_.size(), membership_.self});
    shared_.releaser.watch(*connecting_, channel_);
    introduction = connecting_->introduce();
  } catch (const Error& error) {
    fault = error.what();
  }
  std::string message;
  put_text(message, fault);
  return message + introduction;
}

std::vector<std::string> GpuExecutor::read_introductions(const device::Backend& backend) {
  std::vector<std::string> introductions;
  std::string_view fault;
  for (const std::string& message : inbox_) {
    Reader fields(message);
    fault = fields.text();
    if (!fault.empty()) break;
    introductions.emplace_back(fields.rest());
  }
  fault_ = backend.find_obstacle(introductions, membership_.ranks);
  if (fault_.empty() && !fault.empty()) {
    fault_ = fmt::format("on rank {}, {}", membership_.ranks[introductions.size()], fault);
  }
  return introductions;
}

Task GpuExecutor::connect(Gpus gpus) {
  const int gpu = gpus[membership_.self];
  const std::string identity = device::identify_gpu(gpu);
  co_await channel_.exchange(identity, inbox_);
  const device::Backend* backend = device::choose_backend(config_, membership_.ranks, inbox_);
  fault_.clear();
  if (backend != nullptr) co_await connect_by(*backend, gpu);

  device::Communicator* made = std::exchange(connecting_, nullptr);
  cliques_.push_back({std::move(gpus), fault_.empty() ? made : nullptr});
  if (backend == nullptr || fault_.empty()) co_return;
  retire(made);
  shared_.communicators.end_retired();
  if (membership_.self == 0) {
    log_.write(LogLevel::kWarning,
               fmt::format("CUDA tensors will go through host memory, which is slower than {}: {}",
                           backend->name(), fault_));
  }
}

Task GpuExecutor::connect_by(const device::Backend& backend, int gpu) {
  const std::string message = write_introduction(backend, gpu);
  co_await channel_.exchange(message, inbox_);
  const std::vector<std::string> introductions = read_introductions(backend);
  if (!fault_.empty()) co_return;

  // Connecting may queue work that waits for the peers, so it has a place among the launches.
  LaunchOrder::Ticket ticket(shared_.order, set_);
  co_await await_turn(ticket);
  const Clock::time_point deadline = Clock::now() + config_.start_timeout;
  bool started = false;
  const auto readiness = [&]() -> std::optional<std::string> {
    try {
      if (!std::exchange(started, true)) connecting_->connect(introductions);
      if (connecting_->idle()) return "";
    } catch (const Error& error) {
      return error.what();
    }
    if (Clock::now() < deadline) return std::nullopt;
    return fmt::format("{} did not connect within the start timeout", backend.name());
  };
  co_await await_members(readiness);
}

Task GpuExecutor::await_members(Readiness readiness) {
  fault_.clear();
  do {
    std::optional<std::string> own;
    const Clock::time_point due = Clock::now() + kReportInterval;
    co_await Until([&] {
      own = readiness();
      if (own || Clock::now() >= due) return true;
      poll_soon();
      return false;
    });
    const std::string report = own ? "+" + *own : "";
    co_await channel_.exchange(report, inbox_);
    for (std::size_t member = 0; member < inbox_.size(); ++member) {
      if (inbox_[member].size() <= 1) continue;
      fault_ = fmt::format("on rank {}, {}", membership_.ranks[member], inbox_[member].substr(1));
      co_return;
    }
  } while (std::ranges::any_of(inbox_, &std::string::empty));
}

Task GpuExecutor::await_turn(LaunchOrder::Ticket& ticket) {
  std::string proposal;
  put_number(proposal, ticket.number());
  co_await channel_.exchange(proposal, inbox_);
  for (const std::string& theirs : inbox_) ticket.raise_to(Reader(theirs).number());
  co_await Until([&] {
    if (!ticket.is_next()) poll_soon();
    return ticket.is_next();
  });
}

Task GpuExecutor::launch(device::Communicator& communicator, std::span<const Match* const> batch) {
  std::optional<LaunchOrder::Ticket> ticket;
  if (communicator.has_peers()) co_await await_turn(ticket.emplace(shared_.order, set_));
  check();  // Another set may have had every communicator aborted in the meantime.
  shared_.communicators.end_retired();

  transfers_.clear();
  for (const Match* match : batch) {
    Operation& operation = host_.operation_for(*match);
    if (operation.inputs_ready) operation.inputs_ready->hold_back(communicator.stream());
    append_transfers(*match, operation, membership_, communicator.stream(), transfers_);
  }
  shared_.communicators.begin(communicator, transfers_);
  co_await Until([&] {
    if (is_idle(communicator)) return true;
    channel_.require_no_failure();
    poll_soon();
    return false;
  });

  const auto gpu_work = std::make_shared<GpuWork>();
  gpu_work->ends.push_back(shared_.communicators.end(communicator));
  for (const Match* match : batch) {
    if (match->own != nullptr) match->own->gpu_work = gpu_work;
  }
}

Task GpuExecutor::stage(const Match& match) {
  const cuda::Event* inputs_ready = match.own != nullptr ? match.own->inputs_ready.get() : nullptr;
  const auto readiness = [inputs_ready]() -> std::optional<std::string> {
    if (inputs_ready != nullptr && !inputs_ready->reached()) return std::nullopt;
    return "";
  };
  co_await await_members(readiness);

  std::optional<HostCopy> copy;
  if (inputs_ready != nullptr) {
    const int gpu = inputs_ready->device();
    copy.emplace(match, membership_, copy_streams_.try_emplace(gpu, gpu).first->second.get());
  }
  const std::array batch{copy ? &copy->match() : &match};
  co_await host_.transfer(batch);
  if (copy) copy->deliver();
}

bool GpuExecutor::is_idle(device::Communicator& communicator) const {
  try {
    return communicator.idle();
  } catch (const Error&) {
    channel_.require_no_failure();  // A peer may have aborted on account of a third rank.
    throw;
  }
}

void GpuExecutor::check() const {
  for (const Clique& clique : cliques_) {
    if (clique.communicator != nullptr) is_idle(*clique.communicator);
  }
}

std::shared_ptr<GpuWork> GpuExecutor::launched() const {
  auto gpu_work = std::make_shared<GpuWork>();
  for (const Clique& clique : cliques_) {
    if (clique.communicator != nullptr) gpu_work->ends.emplace_back(clique.communicator->stream());
  }
  return gpu_work;
}

bool GpuExecutor::wind_down() noexcept {
  const Clock::time_point deadline = Clock::now() + kWindDownTime;
  const auto wait_until = [deadline](const auto& condition) {
    for (; !condition(); std::this_thread::sleep_for(1ms)) {
      if (Clock::now() >= deadline) return false;
    }
    return true;
  };
  bool all_drained = true;
  for (const Clique& clique : cliques_) {
    device::Communicator* communicator = clique.communicator;
    if (communicator == nullptr) continue;
    const auto idle = [communicator] { return communicator->idle(); };
    bool drained = false;
    try {
      // Until it is idle, the last kernel may not be in the stream.
      if (wait_until(idle)) {
        const cuda::Event end(communicator->stream());
        drained = wait_until([&] { return idle() && end.reached(); });
      }
      if (drained) {
        communicator->finalize();
        wait_until(idle);
      }
    } catch (const std::exception& error) {
      log_.write(LogLevel::kDebug, error.what());
    }
    all_drained &= drained || !communicator->is_connected();
  }
  return all_drained;
}

}  // namespace roundel

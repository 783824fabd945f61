#include "transport/device/ipc/communicator.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include <fmt/core.h>

namespace roundel::ipc {
namespace {

/// How many commands may be queued behind a meeting that a peer has not reached. The driver blocks
/// once a stream holds about a thousand, and a blocked thread could not end the wait for a lost
/// peer.
constexpr std::uint64_t kMostCommandsAhead = 512;
// A meeting takes two or more commands. One that a peer has reached may still be waited for here,
// and so may the one before it.
static_assert(kMostCommandsAhead / 2 + 3 < Signals::kSlots);
static_assert(sizeof(cuda::kernels::Parts) <= 4096);

std::atomic<std::uint64_t> launches = 0;

std::size_t inbox_bytes_for(std::size_t members, std::size_t staging_bytes) {
  if (members == 1) return std::size_t{1} << 30;  // There is none, but a part's size has 32 bits.
  const std::size_t vectors = staging_bytes / (2 * (members - 1)) / cuda::kernels::kVectorBytes;
  return std::max<std::size_t>(vectors, 1) * cuda::kernels::kVectorBytes;
}

}  // namespace

Communicator::Communicator(const device::Backend& backend, const device::Seat& seat,
                           std::size_t staging_bytes)
    : device::Communicator(backend, seat),
      plan_(members(), self(), inbox_bytes_for(members(), staging_bytes)) {
  cuda::load_kernels(seat.device);
  arguments_.self = self();
  for (std::size_t member = 0; member < members(); ++member) {
    if (member != self()) peers_.push_back({.member = member});
  }
  if (!has_peers()) return;
  staging_ = std::make_unique<Staging>(seat.device, members(), self(),
                                       inbox_bytes_for(members(), staging_bytes));
}

Communicator::~Communicator() {
  if (!staging_) return;
  cuda::release_on(stream().device,
                   [this] { Staging::discard(std::move(staging_), cuda::Event(stream())); });
}

std::string Communicator::introduce() const { return staging_ ? staging_->describe() : ""; }

void Communicator::connect(std::span<const std::string> introductions) {
  if (!has_peers()) return;
  staging_->open(introductions);
  is_open_ = true;
  begin_self_test();
}

void Communicator::begin(std::span<const device::Transfer> transfers) {
  if (has_peers()) ++launches;
  plan_.clear();
  next_step_ = 0;
  plan_.append(transfers);
  queue_steps();
}

bool Communicator::idle() {
  if (interrupted_because_) {
    throw Error("CUDA IPC was aborted in all process sets: " + *interrupted_because_);
  }
  for (std::size_t member = 0; member < members() && is_open_; ++member) {
    if (staging_->signals(member)->gave_up != 0) throw Error("a rank has aborted CUDA IPC");
  }
  if (!queue_steps()) return false;
  if (!is_testing_) return true;
  if (!test_end_) test_end_.emplace(stream());
  if (!test_end_->reached()) return false;
  check_self_test();
  is_testing_ = false;
  return true;
}

bool Communicator::queue_steps() {
  for (; next_step_ < plan_.steps().size(); ++next_step_) {
    if (!has_room()) return false;
    const Step& step = plan_.steps()[next_step_];
    if (step.peers == 0) {
      queue_launch(step);
    } else {
      queue_meeting(step.peers);
    }
  }
  return true;
}

bool Communicator::follow(Peer& peer) const {
  const auto& arrivals = staging_->signals(self())->arrivals[peer.member];
  for (; peer.reached != peer.queued; ++peer.reached) {
    if (arrivals[(peer.reached + 1) % Signals::kSlots] != peer.reached + 1) return false;
  }
  return true;
}

bool Communicator::has_room() {
  return std::ranges::all_of(peers_, [this](Peer& peer) {
    return follow(peer) || commands_ - peer.commands_before[(peer.reached + 1) % Signals::kSlots] <
                               kMostCommandsAhead;
  });
}

void Communicator::queue_launch(const Step& step) {
  for (const Peer& peer : peers_) {
    arguments_.from[peer.member] = staging_->inbox(self(), peer.member, peer.queued);
    arguments_.to[peer.member] = staging_->inbox(peer.member, self(), peer.queued + 1);
  }
  arguments_.size = step.parts;
  std::ranges::copy(plan_.parts_of(step), std::begin(arguments_.parts));
  cuda::launch(stream(), step.kernel, step.blocks, &arguments_);
  ++commands_;
}

// All writes come before all waits, or else three members could wait for each other in a ring. A
// write follows a fence, so whoever sees it sees the kernels' stores too.
void Communicator::queue_meeting(Members members) {
  const cuda::OnGpu scope(stream().device);
  const auto slot_of = [this](std::size_t owner, std::size_t sender, std::uint32_t meeting) {
    const SharedSignals& signals = staging_->signals(owner);
    return signals.on_gpu(&signals->arrivals[sender][meeting % Signals::kSlots]);
  };
  const auto takes_part = [members](const Peer& peer) { return (members >> peer.member & 1) != 0; };
  for (Peer& peer : peers_) {
    if (!takes_part(peer)) continue;
    peer.commands_before[++peer.queued % Signals::kSlots] = commands_++;
    cuda::api().cuStreamWriteValue32_v2(cuda::handle_of(stream()),
                                        slot_of(peer.member, self(), peer.queued), peer.queued, 0);
  }
  for (const Peer& peer : peers_) {
    if (!takes_part(peer)) continue;
    cuda::api().cuStreamWaitValue32_v2(cuda::handle_of(stream()),
                                       slot_of(self(), peer.member, peer.queued), peer.queued,
                                       cuda::kWaitUntilAtLeast);
    ++commands_;
  }
}

void Communicator::interrupt(std::string_view reason) noexcept {
  if (!is_connected()) return;
  interrupted_because_ = reason;
  const auto has_arrived = [this](Peer& peer) { return follow(peer); };
  if (next_step_ < plan_.steps().size() || !std::ranges::all_of(peers_, has_arrived))
    release_waits();
}

void Communicator::release_waits() noexcept {
  // Far beyond any meeting that is queued, and well within the half that a wait takes as later.
  constexpr std::uint32_t kFarAhead = std::uint32_t{1} << 30;
  if (!staging_) return;
  const SharedSignals& own = staging_->signals(self());
  if (own->gave_up.exchange(1) != 0) return;
  for (auto& of_peer : std::span(own->arrivals).first(members())) {
    for (std::atomic<std::uint32_t>& slot : of_peer) slot += kFarAhead;
  }
}

/// Whole numbers, which add exactly, and which no earlier user of the memory has left in it.
float Communicator::test_value(std::size_t member, std::size_t round, std::size_t index) const {
  return static_cast<float>(staging_->signals(member)->token % 10007 + 1 + round * 1000 + index);
}

// Two sums, since the inboxes take turns.
void Communicator::begin_self_test() {
  const SharedSignals& own = staging_->signals(self());
  for (std::size_t round = 0; round < own->test.size(); ++round) {
    auto& values = own->test[round];
    for (std::size_t index = 0; index < values.size(); ++index) {
      values[index] = test_value(self(), round, index);
    }
    std::byte* address = own.on_gpu(values.data());
    const Piece piece{address, address, values.size(), DType::kFloat32, DType::kFloat32};
    plan_.append(std::array{device::Transfer{.piece = piece}});
  }
  is_testing_ = true;
}

void Communicator::check_self_test() const {
  const auto& results = staging_->signals(self())->test;
  for (std::size_t round = 0; round < results.size(); ++round) {
    for (std::size_t index = 0; index < results[round].size(); ++index) {
      float sum = 0;
      for (std::size_t member = 0; member < members(); ++member) {
        sum += test_value(member, round, index);
      }
      if (results[round][index] == sum) continue;
      throw Error(fmt::format("the self-test got {} for a sum of {}", results[round][index], sum));
    }
  }
}

}  // namespace roundel::ipc

std::uint64_t roundel::ipc_launches() { return ipc::launches; }

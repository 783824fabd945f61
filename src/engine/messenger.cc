#include "engine/messenger.h"

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include "cuda/gpu.h"
#include "engine/announcement.h"
#include "engine/operands.h"
#include "engine/process_set.h"
#include "engine/watch/backlog.h"
#include "roundel/errors.h"

namespace roundel {
namespace {

bool is_on_device(const Request& request) { return request.operands[0].memory != Memory::kHost; }

template <typename Heading>
std::size_t write_packet(std::span<std::byte> room, const Heading& heading,
                         std::span<const std::byte> body) {
  std::memcpy(room.data(), &heading, sizeof heading);
  std::ranges::copy(body, room.begin() + sizeof heading);
  return sizeof heading + body.size();
}

template <typename Heading>
std::exception_ptr mismatch(const Request& request, int sender, const Heading& sent, int receiver,
                            const Heading& room) {
  const auto place = [](const Heading& heading) { return heading.on_device ? " on a device" : ""; };
  return std::make_exception_ptr(MismatchError(
      fmt::format("{}: rank {} sends {} elements of {}{}, but rank {} receives {} of {}{}",
                  describe(request), sender, sent.elements, to_string(sent.dtype), place(sent),
                  receiver, room.elements, to_string(room.dtype), place(room))));
}

}  // namespace

Messenger::Heading Messenger::Transfer::heading(Kind kind, std::uint64_t serial) const {
  const Operand& operand = request().operands[0];
  return {kind,          operand.dtype, is_on_device(request()),     set->id(),
          request().tag, serial,        element_count(operand.shape)};
}

const Departure* Messenger::Peer::absence_from(int set) const {
  if (const auto found = left.find(set); found != left.end()) return &found->second;
  return loss ? &*loss : nullptr;
}

void Messenger::enqueue(std::shared_ptr<ProcessSet> set, std::shared_ptr<Operation> operation) {
  Transfer transfer{.set = std::move(set), .operation = std::move(operation)};
  const Request& request = transfer.request();
  const Operand& operand = request.operands[0];
  if (request.cuda) transfer.operation->inputs_ready = std::make_shared<cuda::Event>(*request.cuda);
  if (!is_on_device(request)) {
    transfer.data = {static_cast<std::byte*>(const_cast<void*>(operand.input)),
                     input_bytes(operand)};
  }
  // Checked under this lock, so that `close` finds whatever passes.
  const std::scoped_lock lock(mutex_);
  if (const auto reason = transfer.set->closure()) std::rethrow_exception(blame(reason, request));
  submitted_.push_back(std::move(transfer));
  has_submissions_ = true;
}

bool Messenger::work(Operations& finished) {
  bool advanced = has_submissions_;
  if (advanced) take_submissions();
  for (auto& [rank, peer] : peers_) advanced |= write_packets(peer);
  transport_.poll_pipes();
  for (auto& [rank, peer] : peers_) {
    if (!read_packets(peer)) continue;
    advanced = true;
    write_packets(peer);
  }
  if (any_absent_) fail_orphans();
  hand_back(finished);
  return advanced;
}

Messenger::Peer& Messenger::peer_of(int rank) {
  if (const auto found = peers_.find(rank); found != peers_.end()) return found->second;
  std::unique_ptr<Pipe> pipe = transport_.open_pipe(rank);
  Peer& peer = peers_[rank];
  peer.rank = rank;
  peer.pipe = std::move(pipe);
  return peer;
}

void Messenger::take_submissions() {
  const std::scoped_lock lock(mutex_);
  has_submissions_.store(false, std::memory_order_relaxed);
  for (Transfer& transfer : submitted_) {
    ++unfinished_;
    const int rank = transfer.request().peer;
    try {
      if (const auto reason = transfer.set->closure()) std::rethrow_exception(reason);
      for (const int each : rank == kAnyRank ? transfer.set->ranks() : std::span(&rank, 1)) {
        peer_of(each);
      }
    } catch (...) {
      transfer.operation->error = blame(std::current_exception(), transfer.request());
      finish(transfer);
      continue;
    }
    if (transfer.request().collective == Collective::kReceive) {
      admit_receive(std::move(transfer));
    } else {
      Peer& peer = peers_.at(rank);
      peer.sends.emplace(peer.next_serial++, std::move(transfer));
    }
  }
  submitted_.clear();
}

void Messenger::admit_receive(Transfer receive) {
  const Request& request = receive.request();
  const int set = receive.set->id();
  for (auto& [rank, peer] : peers_) {
    if ((request.peer != rank && request.peer != kAnyRank) || peer.absence_from(set) != nullptr) {
      continue;
    }
    const auto offer = std::ranges::find_if(peer.offers, [&](const Offer& each) {
      return each.heading.set == set && each.heading.tag == request.tag;
    });
    if (offer == peer.offers.end()) continue;
    meet(peer, std::move(receive), offer->heading, std::as_bytes(std::span(offer->data)));
    peer.offers.erase(offer);
    return;
  }
  unmatched_.push_back(std::move(receive));
}

bool Messenger::read_packets(Peer& peer) {
  if (peer.loss) return false;
  // Bounded, so that a long transfer leaves the process sets their turns.
  for (std::size_t count = 0; count < Pipe::kSlots; ++count) {
    std::span<const std::byte> packet;
    try {
      packet = peer.pipe->front();
    } catch (const DepartureError& gone) {
      peer.loss = gone.departure();
      return any_absent_ = true;
    }
    if (packet.empty()) return count > 0;
    Heading heading;
    std::memcpy(&heading, packet.data(), sizeof heading);
    read(peer, heading, packet.subspan(sizeof heading));
    peer.pipe->pop();
  }
  return true;
}

void Messenger::read(Peer& peer, const Heading& heading, std::span<const std::byte> body) {
  const std::string_view text(reinterpret_cast<const char*>(body.data()), body.size());
  if (heading.kind == Kind::kData) return take_data(peer, heading.serial, body);
  if (heading.kind == Kind::kLeft) {
    Reader record(text);
    peer.left[heading.set] = Departure::read(record);
    std::erase_if(peer.offers, [&](const Offer& each) { return each.heading.set == heading.set; });
    any_absent_ = true;
    return;
  }
  if (heading.kind != Kind::kOffer) return read_answer(peer, heading);

  const auto receive = std::ranges::find_if(unmatched_, [&](const Transfer& each) {
    const Request& request = each.request();
    return each.set->id() == heading.set && request.tag == heading.tag &&
           (request.peer == peer.rank || request.peer == kAnyRank);
  });
  if (receive == unmatched_.end()) return peer.offers.push_back({heading, std::string(text)});
  meet(peer, std::move(*receive), heading, body);
  unmatched_.erase(receive);
}

void Messenger::read_answer(Peer& peer, const Heading& heading) {
  const auto found = peer.sends.find(heading.serial);
  if (found == peer.sends.end()) return;  // Its set has been closed.
  Transfer& send = found->second;
  Operation& operation = *send.operation;
  if (!operation.transferring.exchange(true, std::memory_order_relaxed)) {
    ++peer.matches;
    if (operation.timing) operation.timing->agreed = Operation::Time::clock::now();
  }
  if (heading.kind == Kind::kWanted && !heading.on_device) {
    return peer.wanted.push_back(heading.serial);
  }
  if (heading.kind == Kind::kRefused) {
    operation.error =
        mismatch(send.request(), rank_, send.heading(Kind::kOffer, 0), peer.rank, heading);
  }
  heading.kind == Kind::kWanted ? broadcast_in_pair(peer, send, heading.serial) : finish(send);
  peer.sends.erase(found);
}

void Messenger::meet(Peer& peer, Transfer receive, const Heading& offer,
                     std::span<const std::byte> data) const {
  ++peer.matches;
  Operation& operation = *receive.operation;
  operation.result.source = peer.rank;
  operation.transferring.store(true, std::memory_order_relaxed);
  if (operation.timing) operation.timing->agreed = Operation::Time::clock::now();
  Heading answer = receive.heading(Kind::kWanted, offer.serial);
  if (answer.dtype != offer.dtype || answer.elements != offer.elements ||
      answer.on_device != offer.on_device) {
    answer.kind = Kind::kRefused;
    operation.error = mismatch(receive.request(), peer.rank, offer, rank_, answer);
  }
  const bool is_whole = !operation.error && !offer.on_device && data.size() == receive.data.size();
  peer.receives.emplace(offer.serial, std::move(receive));
  if (is_whole) return take_data(peer, offer.serial, data);
  peer.answers.push_back({answer, {}});
}

void Messenger::take_data(Peer& peer, std::uint64_t serial, std::span<const std::byte> data) {
  const auto found = peer.receives.find(serial);
  if (found == peer.receives.end()) return;  // Its set has been closed.
  Transfer& receive = found->second;
  std::ranges::copy(data, receive.data.subspan(receive.moved).begin());
  receive.moved += data.size();
  if (receive.moved < receive.data.size()) return;
  peer.answers.push_back({receive.heading(Kind::kReceived, serial), {}});
}

void Messenger::broadcast_in_pair(Peer& peer, Transfer& transfer, std::uint64_t serial) {
  Request& request = transfer.operation->request;
  Operand& operand = request.operands[0];
  request.root = request.collective == Collective::kSend ? rank_ : peer.rank;
  request.collective = Collective::kBroadcast;
  request.name = fmt::format("send {} of rank {}", serial, request.root);
  operand.output = const_cast<void*>(operand.input);
  operand.shape = {static_cast<std::int64_t>(element_count(operand.shape))};
  announce(request, 2, nullptr, transfer.operation->announcement);
  try {
    if (!peer.pair) peer.pair = engine_.open_pair(peer.rank);
    if (!peer.pair->enqueue(transfer.operation)) throw Error("a send was matched twice");
    --unfinished_;
  } catch (const Error&) {
    transfer.operation->error = std::current_exception();
    finish(transfer);
  }
}

bool Messenger::write_packets(Peer& peer) {
  for (std::size_t count = 0; count < Pipe::kSlots; ++count) {
    const bool has_news =
        !peer.answers.empty() || peer.offered < peer.next_serial || !peer.wanted.empty();
    const std::span<std::byte> room =
        has_news && !peer.loss ? peer.pipe->room() : std::span<std::byte>();
    if (room.empty()) return count > 0;
    std::size_t bytes = write_answer(peer, room);
    if (bytes == 0) bytes = write_offer(peer, room);
    if (bytes == 0) bytes = write_data(peer, room);
    if (bytes > 0) peer.pipe->send(bytes);
  }
  return true;
}

std::size_t Messenger::write_answer(Peer& peer, std::span<std::byte> room) {
  if (peer.answers.empty()) return 0;
  const auto [heading, text] = std::move(peer.answers.front());
  peer.answers.pop_front();
  if (heading.kind == Kind::kReceived || heading.kind == Kind::kRefused) {
    if (auto receive = peer.receives.extract(heading.serial)) finish(receive.mapped());
  } else if (heading.kind == Kind::kWanted && heading.on_device) {
    auto receive = peer.receives.extract(heading.serial);
    if (!receive) return 0;  // Its set has been closed, and the sender must not commit itself.
    broadcast_in_pair(peer, receive.mapped(), heading.serial);
  }
  return write_packet(room, heading, std::as_bytes(std::span(text)));
}

std::size_t Messenger::write_offer(Peer& peer, std::span<std::byte> room) {
  const auto next = peer.sends.lower_bound(peer.offered);
  peer.offered = next == peer.sends.end() ? peer.next_serial : next->first + 1;
  if (next == peer.sends.end()) return 0;
  const auto& [serial, send] = *next;
  const bool fits = sizeof(Heading) + send.data.size() <= room.size();
  return write_packet(room, send.heading(Kind::kOffer, serial),
                      send.data.first(fits ? send.data.size() : 0));
}

std::size_t Messenger::write_data(Peer& peer, std::span<std::byte> room) {
  if (peer.wanted.empty()) return 0;
  const auto found = peer.sends.find(peer.wanted.front());
  if (found == peer.sends.end()) {
    peer.wanted.pop_front();
    return 0;
  }
  auto& [serial, send] = *found;
  const std::span<const std::byte> rest = send.data.subspan(send.moved);
  const std::size_t bytes = std::min(rest.size(), room.size() - sizeof(Heading));
  send.moved += bytes;
  if (bytes == rest.size()) peer.wanted.pop_front();
  return write_packet(room, Heading{.kind = Kind::kData, .serial = serial}, rest.first(bytes));
}

// A receive from any rank can do without those that have ended well, while others remain.
const Departure* Messenger::find_obstacle(const Transfer& receive) const {
  const int set = receive.set->id();
  if (const int rank = receive.request().peer; rank != kAnyRank) {
    return peers_.at(rank).absence_from(set);
  }
  const Departure* obstacle = nullptr;
  bool has_hope = false;
  for (const int rank : receive.set->ranks()) {
    const Departure* const absence = peers_.at(rank).absence_from(set);
    if (absence != nullptr && absence->is_failure()) return absence;
    if (absence != nullptr) obstacle = absence;
    has_hope = has_hope || (absence == nullptr && rank != rank_);
  }
  return has_hope ? nullptr : obstacle;
}

void Messenger::fail_orphans() {
  fail_where([this](const Transfer& transfer, const Peer* peer) -> std::exception_ptr {
    const Departure* const absence =
        peer != nullptr ? peer->absence_from(transfer.set->id()) : find_obstacle(transfer);
    if (absence == nullptr) return nullptr;
    engine_.report_loss(*absence);
    return std::make_exception_ptr(DepartureError(*absence));
  });
}

template <typename Reason>
void Messenger::fail_where(Reason reason_for) {
  const auto fails = [&](Transfer& transfer, const Peer* peer) {
    const std::exception_ptr reason = reason_for(transfer, peer);
    if (!reason) return false;
    transfer.operation->error = blame(reason, transfer.request());
    finish(transfer);
    return true;
  };
  unmatched_.remove_if([&](Transfer& receive) { return fails(receive, nullptr); });
  for (auto& [rank, peer] : peers_) {
    for (std::map<std::uint64_t, Transfer>* transfers : {&peer.sends, &peer.receives}) {
      for (auto each = transfers->begin(); each != transfers->end();) {
        each = fails(each->second, &peer) ? transfers->erase(each) : std::next(each);
      }
    }
  }
}

void Messenger::finish(Transfer& transfer) {
  --unfinished_;
  finished_.push_back(std::move(transfer.operation));
}

void Messenger::hand_back(Operations& finished) {
  std::ranges::move(finished_, std::back_inserter(finished));
  finished_.clear();
}

void Messenger::close(const ProcessSet& set, const std::optional<Departure>& leaving,
                      Operations& finished) {
  // What the smallest packet has room for.
  constexpr std::size_t kMaxReasonBytes = 180;
  take_submissions();
  const std::exception_ptr reason = set.closure();
  fail_where([&](const Transfer& transfer, const Peer* /*peer*/) {
    return transfer.set.get() == &set ? reason : nullptr;
  });
  for (auto& [rank, peer] : peers_) {
    std::erase_if(peer.offers, [&](const Offer& each) { return each.heading.set == set.id(); });
    if (!leaving || !std::ranges::binary_search(set.ranks(), rank)) continue;
    if (peer.absence_from(set.id()) != nullptr) continue;
    peer.answers.push_back(
        {{.kind = Kind::kLeft, .set = set.id()}, leaving->encode(kMaxReasonBytes)});
    // Nothing else is written here, since that could open a set while the engine is closing one.
    const std::span<std::byte> room = peer.pipe->room();
    if (peer.answers.size() == 1 && !room.empty()) peer.pipe->send(write_answer(peer, room));
  }
  hand_back(finished);
}

template <typename Visit>
void Messenger::for_each_transfer(Visit visit) {
  for (Transfer& receive : unmatched_) visit(receive, nullptr);
  for (auto& [rank, peer] : peers_) {
    for (auto& [serial, send] : peer.sends) visit(send, &peer);
    for (auto& [serial, receive] : peer.receives) visit(receive, &peer);
  }
}

Operations Messenger::unfinished() {
  Operations operations;
  for_each_transfer(
      [&](const Transfer& transfer, const Peer*) { operations.push_back(transfer.operation); });
  return operations;
}

void Messenger::inspect(Operation::Time now, watch::Snapshot& snapshot) {
  if (has_submissions_) take_submissions();
  std::map<int, std::vector<watch::Message>> by_peer;
  for_each_transfer([&](Transfer& transfer, const Peer* peer) {
    Operation& operation = *transfer.operation;
    const int rank = peer != nullptr ? peer->rank : operation.request.peer;
    for (const int each : rank == kAnyRank ? transfer.set->ranks() : std::span(&rank, 1)) {
      if (each != rank_ || rank == rank_) by_peer[each].push_back({&operation, transfer.set->id()});
    }
    // A receive may be posted long before it is needed, so only a thread's wait counts.
    if (operation.sleeper == 0 || operation.transferring) return;
    if (!transfer.awaited_since) transfer.awaited_since = now;
    transfer.set->expire_if_late(operation.request, now - *transfer.awaited_since, snapshot);
  });
  for (const auto& [rank, peer] : peers_) {
    if (peer.matches == 0 && !by_peer.contains(rank)) continue;
    watch::add_backlog({.peer = rank, .matches = peer.matches}, rank_, by_peer[rank], now,
                       snapshot);
  }
}

}  // namespace roundel

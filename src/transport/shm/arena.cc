#include "transport/shm/arena.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace roundel::shm {
namespace {

// Two cache lines, because processors fetch them in pairs.
constexpr std::size_t kCounterBytes = 2 * kCacheLine;
constexpr std::size_t kExitBytes = round_up(8 + Departure::kMaxBytes, kCounterBytes);
// A step's trays and tensor slices should stay in the second-level cache.
constexpr std::size_t kMaxLaneBytes = std::size_t{128} << 10;
constexpr std::size_t kMaxMailboxBytes = std::size_t{8} << 10;

std::size_t whole_lines(std::size_t bytes, std::size_t most) {
  return std::clamp(bytes / kCacheLine * kCacheLine, kCacheLine, most);
}

}  // namespace

// A member's staging memory is two boards of one lane, and one tray for each peer.
Layout::Layout(std::size_t members, std::size_t staging_bytes)
    : lane_bytes(whole_lines(staging_bytes / (Arena::kLanes * members), kMaxLaneBytes)),
      mailbox_bytes(whole_lines(staging_bytes / 16, kMaxMailboxBytes)),
      mailboxes_at(members * kCounterBytes + kExitBytes),
      boards_at(round_up(mailboxes_at + members * 2 * mailbox_bytes, SharedFile::page_size())),
      trays_at(boards_at + members * 2 * lane_bytes),
      total_bytes(round_up(trays_at + members * (members - 1) * Arena::kLanes * lane_bytes,
                           SharedFile::page_size())) {}

Arena::Arena(std::shared_ptr<Host> host, std::vector<int> ranks, const Layout& layout,
             std::size_t offset)
    : host_(std::move(host)),
      ranks_(std::move(ranks)),
      self_(std::ranges::find(ranks_, host_->rank()) - ranks_.begin()),
      layout_(layout),
      offset_(offset),
      memory_(host_->memory().map(offset, layout.total_bytes)) {
  for (std::size_t distance = 1; distance < size(); ++distance) {
    peers_.push_back((self_ + distance) % size());
  }
}

Arena::~Arena() {
  if (++exit().closed == size()) host_->memory().discard(offset_, layout_.total_bytes);
}

Arena::Progress& Arena::progress(std::size_t member) const {
  return *reinterpret_cast<Progress*>(memory_.get() + member * kCounterBytes);
}

Arena::Exit& Arena::exit() const {
  static_assert(sizeof(Exit) <= kExitBytes);
  return *reinterpret_cast<Exit*>(memory_.get() + size() * kCounterBytes);
}

void Arena::leave(const Departure& departure) {
  if (!exit().claimed.exchange(true)) {
    departure.encode().copy(exit().departure.data(), Departure::kMaxBytes);
    exit().recorded = true;
  }
  progress(self_).has_left = true;
  ring_peers();
}

// Letter n goes in mailbox n % 2. Nobody can still be reading letter n - 2 there: each peer posted
// its letter n - 1 only after it had done so. Boards alternate for the same reason.
Arena::Mailbox& Arena::mailbox(std::size_t member, std::uint64_t letter) const {
  return *reinterpret_cast<Mailbox*>(memory_.get() + layout_.mailboxes_at +
                                     (2 * member + letter % 2) * layout_.mailbox_bytes);
}

std::byte* Arena::board(std::size_t member, std::uint64_t step) const {
  return memory_.get() + layout_.boards_at + (2 * member + step % 2) * lane_bytes();
}

std::byte* Arena::tray(std::size_t peer, std::size_t lane) const {
  const auto [low, high] = std::minmax(self_, peer);
  const std::size_t pair = high * (high - 1) / 2 + low;
  const std::size_t held = (steps_ + (self_ == high ? 1 : 0)) % 2;
  return memory_.get() + layout_.trays_at + ((2 * pair + held) * kLanes + lane) * lane_bytes();
}

void Arena::ring_peers() const {
  for (const std::size_t peer : peers_) host_->ring(ranks_[peer]);
}

void Arena::finish_step() {
  awaiting_letters_ = false;
  progress(self_).steps.store(++steps_);
  ring_peers();
}

bool Arena::has_arrived(std::size_t member) const {
  return awaiting_letters_ ? mailbox(member, letters_).letter.load() == letters_
                           : progress(member).steps.load() >= steps_;
}

bool Arena::all_arrived() const {
  if (std::ranges::all_of(peers_, [this](std::size_t peer) { return has_arrived(peer); })) {
    return true;
  }
  if (host_->anybody_gone()) {
    // A rank that did its part and then left is no obstacle. Looking at its fate first ensures that
    // its part is seen.
    std::vector<int> lost{host_->rank()};
    for (const std::size_t peer : peers_) {
      if (host_->is_gone(ranks_[peer]) && !has_arrived(peer)) lost.push_back(ranks_[peer]);
    }
    host_->require_present(lost);
  }
  const auto is_lost = [this](std::size_t peer) {
    return progress(peer).has_left && !has_arrived(peer);
  };
  if (!exit().recorded || std::ranges::none_of(peers_, is_lost)) return false;
  Reader record({exit().departure.data(), exit().departure.size()});
  throw DepartureError(Departure::read(record));
}

std::vector<std::size_t> Arena::absentees() const {
  std::vector<std::size_t> members;
  for (std::size_t member = 0; member < size(); ++member) {
    if (!has_arrived(member)) members.push_back(member);
  }
  return members;
}

bool Arena::any_member_gone() const {
  return exit().claimed || (host_->anybody_gone() && std::ranges::any_of(ranks_, [this](int rank) {
                              return host_->is_gone(rank);
                            }));
}

void Arena::require_no_failure() const {
  try {
    if (host_->anybody_gone()) host_->require_present(ranks_);
  } catch (const DepartureError& loss) {
    if (loss.departure().is_failure()) throw;
  }
}

bool Arena::exchange_wanted() const {
  const std::uint64_t next = letters_ + 1;
  return any_member_gone() || std::ranges::any_of(peers_, [&](std::size_t peer) {
           return mailbox(peer, next).letter.load() == next;
         });
}

Task Arena::exchange(std::string_view message, std::span<std::string> inbox) {
  const std::size_t capacity = layout_.mailbox_bytes - sizeof(Mailbox);
  for (std::string& received : inbox) received.clear();
  // A long message takes several letters. The first tells everybody how many the longest needs.
  std::size_t longest = message.size();
  for (std::size_t sent = 0; sent == 0 || sent < longest; sent += capacity) {
    Mailbox& own = mailbox(self_, ++letters_);
    own.message_bytes = message.size();
    if (sent < message.size()) message.copy(own.content(), capacity, sent);
    own.letter.store(letters_);
    awaiting_letters_ = true;
    ring_peers();
    co_await next_step();

    for (const std::size_t peer : peers_) {
      Mailbox& theirs = mailbox(peer, letters_);
      const std::size_t bytes = theirs.message_bytes;
      longest = std::max(longest, bytes);
      if (sent < bytes) inbox[peer].append(theirs.content(), std::min(capacity, bytes - sent));
    }
  }
  inbox[self_].append(message);
}

}  // namespace roundel::shm

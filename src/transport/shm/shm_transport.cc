#include "transport/shm/shm_transport.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <map>

#include "transport/shm/arena.h"
#include "transport/shm/direct.h"
#include "transport/shm/shm_pipe.h"
#include "transport/shm/staged.h"

namespace roundel::shm {
namespace {

// A direct read costs two more exchanges, a system call, and the pinning of each piece's pages.
// Trays are at their best when both sides fill them and the data stays in cache, so two-way traffic
// has to be larger before a single copy wins. An allgather's trays are filled from lines that its
// local copy reads anyway, so there it never does. Within these bounds, a Race decides.
constexpr std::size_t kMinDirectBytesOneWay = std::size_t{64} << 10;
// Beyond the caches, it pays that sender and receiver each do half of the waiting for memory.
constexpr std::size_t kMaxDirectBytesOneWay = std::size_t{16} << 20;
constexpr std::size_t kMinDirectBytesAlltoall = std::size_t{1} << 20;
constexpr std::size_t kNeverDirect = SIZE_MAX;
constexpr std::size_t kMinDirectBytesPerPiece = std::size_t{16} << 10;

/// The part of the last-level cache that each of `ranks` can count on. Not from sysconf, which adds
/// up the caches of all dies although a core reaches only that of its own.
std::size_t cache_share(int ranks) {
  std::size_t kibibytes = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kibibytes;
  constexpr std::size_t kTypical = std::size_t{16} << 20;
  return (kibibytes > 0 ? kibibytes << 10 : kTypical) / static_cast<std::size_t>(ranks);
}

/// Chooses, alike on every member, how each collective runs.
class ShmChannel final : public Channel {
 public:
  ShmChannel(const Config& config, std::shared_ptr<Host> host, std::vector<int> ranks,
             const Layout& layout, std::size_t offset)
      : policy_(config.direct_read),
        cache_bytes_(cache_share(host->size())),
        arena_(std::move(host), std::move(ranks), layout, offset),
        staged_(arena_, cache_bytes_),
        direct_(arena_, Log(config)) {}

  Task exchange(std::string_view message, std::span<std::string> inbox) override {
    return arena_.exchange(message, inbox);
  }
  [[nodiscard]] std::size_t eager_bytes() const override {
    return eager_share(1024, arena_.size());
  }
  [[nodiscard]] bool exchange_wanted() const override { return arena_.exchange_wanted(); }
  void require_no_failure() const override { arena_.require_no_failure(); }
  [[nodiscard]] std::vector<std::size_t> absentees() const override { return arena_.absentees(); }
  void leave(const Departure& departure) override { arena_.leave(departure); }
  [[nodiscard]] std::uint64_t activity() const override { return arena_.activity(); }

  // Reductions are always staged: the trays fuse the transfer with the arithmetic, whereas a direct
  // read would have to land in a buffer first, and the result be read a second time.
  Task allreduce(const Payload& payload) override { return staged_.allreduce(payload); }
  Task reducescatter(std::span<const Payload> shares) override {
    return staged_.reducescatter(shares);
  }
  Task reduce_at_owners(std::span<const Payload> shares) override {
    return staged_.reduce_at_owners(shares);
  }

  Task allgather(std::span<const Payload> blocks, Traffic traffic) override {
    const bool one_way = std::ranges::count(blocks, 0U, &Payload::bytes) + 1 == std::ssize(blocks);
    const bool may_read = one_way && traffic.longest <= kMaxDirectBytesOneWay;
    return deliver(blocks.subspan(arena_.self(), 1), blocks, traffic,
                   may_read ? kMinDirectBytesOneWay : kNeverDirect);
  }
  Task alltoall(std::span<const Payload> outgoing, std::span<const Payload> incoming,
                Traffic traffic) override {
    return deliver(outgoing, incoming, traffic, kMinDirectBytesAlltoall);
  }

 private:
  [[nodiscard]] bool may_read_directly(Traffic traffic, std::size_t min_direct_bytes) const {
    if (policy_ == DirectRead::kNever || !traffic.verbatim || !direct_.works()) return false;
    return policy_ == DirectRead::kAlways ||
           traffic.longest >= std::max(min_direct_bytes, traffic.pieces * kMinDirectBytesPerPiece);
  }

  Task deliver(std::span<const Payload> outgoing, std::span<const Payload> incoming,
               Traffic traffic, std::size_t min_direct_bytes) {
    std::size_t touched = 0;
    for (const Payload& payload : outgoing) touched += payload.bytes();
    for (const Payload& payload : incoming) touched += payload.bytes();
    const Stores stores = touched > cache_bytes_ ? Stores::kAroundCache : Stores::kCached;

    bool reads_directly = may_read_directly(traffic, min_direct_bytes);
    Race* race = nullptr;
    if (reads_directly && policy_ == DirectRead::kAuto) {
      race = &races_[{outgoing.size() == 1, std::bit_width(traffic.longest)}];
      if (race->awaits_verdict()) {
        const std::string report = race->report();
        std::vector<std::string> reports(arena_.size());
        co_await arena_.exchange(report, reports);
        race->decide(reports);
      }
      reads_directly = race->reads_directly();
    }

    const auto start = std::chrono::steady_clock::now();
    if (reads_directly) co_await direct_.deliver(outgoing, incoming, stores);
    if (!reads_directly || !direct_.works()) {
      co_await staged_.deliver(outgoing, incoming, traffic.longest, stores);
    }
    if (race != nullptr) race->record(std::chrono::steady_clock::now() - start, traffic.longest);
  }

  DirectRead policy_;
  std::size_t cache_bytes_;
  Arena arena_;
  StagedCollectives staged_;
  DirectDelivery direct_;
  /// By whether they are for broadcasts, and by the bits of their size.
  std::map<std::pair<bool, std::size_t>, Race> races_;
};

class ShmTransport final : public Transport {
 public:
  ShmTransport(const Config& config, Meeting meeting)
      : config_(config),
        host_(std::make_shared<Host>(config, std::move(meeting))),
        pipes_at_(host_->reserved_bytes() +
                  Layout(host_->size(), config.staging_bytes).total_bytes),
        pairs_at_(pipes_at_ + bytes_for_pipes(host_->size(), config.staging_bytes)),
        arenas_at_(offset_of_pair(0, host_->size())) {}

  // Offsets are never reused, so a new arena is zero without anybody clearing it.
  Reservation reserve(const std::vector<int>& job_ranks) override {
    const std::vector<int> ranks = local_ranks(job_ranks);
    if (ranks.empty() || ranks.front() != host_->rank()) return {};
    return {arenas_at_ + host_->claim(Layout(ranks.size(), config_.staging_bytes).total_bytes)};
  }

  std::unique_ptr<Channel> open_channel(const std::vector<int>& job_ranks,
                                        std::span<const Reservation> by_member) override {
    const std::vector<int> ranks = local_ranks(job_ranks);
    const auto first =
        std::ranges::lower_bound(job_ranks, host_->job_ranks()[ranks.front()]) - job_ranks.begin();
    return std::make_unique<ShmChannel>(
        config_, host_, ranks, Layout(ranks.size(), config_.staging_bytes),
        by_member.empty() ? host_->reserved_bytes() : by_member[first].offset);
  }

  std::unique_ptr<Channel> open_pair_channel(int peer) override {
    const auto [low, high] = std::minmax(config_.placement.rank, peer);
    const std::vector<int> ranks = local_ranks({low, high});
    const Reservation place =
        ranks.size() == 2 ? Reservation{offset_of_pair(ranks[0], ranks[1])} : reserve({low, high});
    return open_channel({low, high}, std::array{place, place});
  }

  std::unique_ptr<Pipe> open_pipe(int rank) override {
    return shm::open_pipe(host_, local_ranks({rank}).front(), pipes_at_, config_.staging_bytes);
  }
  void poll_pipes() override {}

  void sleep(std::chrono::nanoseconds timeout, const std::function<bool()>& still_idle) override {
    host_->sleep(timeout, still_idle);
  }
  void wake() override { host_->ring(host_->rank()); }
  [[nodiscard]] bool oversubscribed() const override { return host_->oversubscribed(); }
  void leave(const Departure& departure) override { host_->leave(departure); }

  bool post(int rank, std::string_view note) override { return host_->post(rank, note); }
  std::vector<Note> collect() override { return host_->collect(); }

 private:
  [[nodiscard]] std::size_t offset_of_pair(std::size_t low, std::size_t high) const {
    return pairs_at_ + (high * (high - 1) / 2 + low) * Layout(2, config_.staging_bytes).total_bytes;
  }

  /// Of those that are on this host.
  [[nodiscard]] std::vector<int> local_ranks(const std::vector<int>& job_ranks) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < host_->size(); ++rank) {
      if (std::ranges::binary_search(job_ranks, host_->job_ranks()[rank])) ranks.push_back(rank);
    }
    return ranks;
  }

  Config config_;
  std::shared_ptr<Host> host_;
  // The file holds the host's own part, the first arena, the pipes, the pairs' arenas and then
  // the others.
  std::size_t pipes_at_;
  std::size_t pairs_at_;
  std::size_t arenas_at_;
};

}  // namespace

std::unique_ptr<Transport> make_transport(const Config& config, Meeting meeting) {
  return std::make_unique<ShmTransport>(config, std::move(meeting));
}

}  // namespace roundel::shm

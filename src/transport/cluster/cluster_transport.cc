#include "transport/cluster/cluster_transport.h"

#include <algorithm>
#include <atomic>
#include <set>

#include <fmt/core.h>

#include "transport/cluster/alltoall.h"
#include "transport/cluster/message_exchange.h"
#include "transport/cluster/network_pipe.h"
#include "transport/cluster/pipeline.h"
#include "transport/cluster/stages.h"

namespace roundel::cluster {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

class ClusterChannel final : public Channel {
 public:
  ClusterChannel(std::shared_ptr<Link> link, std::unique_ptr<Channel> local, HostMap host_map,
                 std::size_t staging_bytes, std::size_t eager_bytes_of_pair)
      : eager_bytes_(eager_share(eager_bytes_of_pair, host_map.members())),
        link_(std::move(link)),
        local_(std::move(local)),
        host_map_(std::move(host_map)),
        slots_(host_map_.most_owners()),
        exchange_(*link_, *local_, host_map_),
        staged_(*link_, *local_, slots_, host_map_, staging_bytes),
        unstaged_(*link_, *local_, slots_,
                  HostMap::scattered(host_map_.members(), host_map_.self()), staging_bytes),
        alltoall_(*link_, *local_, slots_, host_map_, staging_bytes) {}

  Task exchange(std::string_view message, std::span<std::string> inbox) override {
    return link_->run(exchange_.run(message, inbox));
  }
  [[nodiscard]] std::size_t eager_bytes() const override { return eager_bytes_; }
  [[nodiscard]] bool exchange_wanted() const override {
    return link_->doomed() || exchange_.wanted();
  }
  void require_no_failure() const override { local_->require_no_failure(); }
  [[nodiscard]] std::vector<std::size_t> absentees() const override { return {}; }
  void leave(const Departure& departure) override {
    link_->say_farewell(departure);
    local_->leave(departure);
  }
  [[nodiscard]] std::uint64_t activity() const override {
    return link_->activity() + local_->activity();
  }

  Task allreduce(const Payload& payload) override { return link_->run(reduce({&payload, 1})); }
  Task reducescatter(std::span<const Payload> shares) override {
    return link_->run(reduce(shares));
  }
  Task reduce_at_owners(std::span<const Payload> shares) override {
    return link_->run(staged_.reduce_at_owners(shares));
  }
  Task allgather(std::span<const Payload> blocks, Traffic /*traffic*/) override {
    return link_->run(staged_.allgather(blocks));
  }
  Task alltoall(std::span<const Payload> outgoing, std::span<const Payload> incoming,
                Traffic traffic) override {
    return link_->run(alltoall_.run(outgoing, incoming, traffic));
  }

 private:
  /// An allreduce of one payload, or a reducescatter of one for each member.
  Task reduce(std::span<const Payload> payloads) {
    const auto through = [](Pipeline& pipeline, std::span<const Payload> chosen) {
      return chosen.size() == 1 ? pipeline.allreduce(chosen[0]) : pipeline.reducescatter(chosen);
    };
    if (std::ranges::all_of(payloads, [](const Payload& payload) {
          return std::ranges::all_of(payload.entries(), has_stages);
        })) {
      co_await through(staged_, payloads);
      co_return;
    }
    std::vector<Payload> with_stages(payloads.size());
    std::vector<Payload> without(payloads.size());
    for (std::size_t index = 0; index < payloads.size(); ++index) {
      for (const Piece& piece : payloads[index].entries()) {
        (has_stages(piece) ? with_stages : without)[index].append(piece);
      }
    }
    co_await through(staged_, with_stages);
    co_await through(unstaged_, without);
  }

  std::size_t eager_bytes_;
  std::shared_ptr<Link> link_;
  std::unique_ptr<Channel> local_;
  HostMap host_map_;
  ChunkSlots slots_;
  MessageExchange exchange_;
  Pipeline staged_;
  /// Sends every member's own values to the owner, for what cannot be reduced host by host.
  Pipeline unstaged_;
  Alltoall alltoall_;
};

class ClusterTransport final : public Transport {
 public:
  ClusterTransport(Config config, std::unique_ptr<Transport> local,
                   std::shared_ptr<PointToPoint> network, std::size_t eager_bytes_of_pair)
      : config_(std::move(config)),
        local_(std::move(local)),
        network_(std::move(network)),
        eager_bytes_of_pair_(eager_bytes_of_pair) {}

  Reservation reserve(const std::vector<int>& ranks) override {
    return {local_->reserve(ranks).offset, free_tag_};
  }

  std::unique_ptr<Channel> open_channel(const std::vector<int>& ranks,
                                        std::span<const Reservation> by_member) override {
    std::unique_ptr<Channel> local = local_->open_channel(ranks, by_member);
    if (std::ranges::all_of(ranks, [this](int rank) { return is_near(rank); })) return local;
    std::unique_ptr<Channel> channel = span_hosts(ranks, std::move(local), take_tags(by_member));
    if (by_member.empty()) link_of_all_ = links_.back();
    return channel;
  }

  // No two pairs that share a rank have the same sum, and so the same tags.
  std::unique_ptr<Channel> open_pair_channel(int peer) override {
    std::unique_ptr<Channel> local = local_->open_pair_channel(peer);
    if (is_near(peer)) return local;
    const auto [low, high] = std::minmax(config_.placement.rank, peer);
    const int first_tag =
        first_tag_of_pairs() + (low + high) % config_.placement.size * kTagsPerSet;
    return span_hosts({low, high}, std::move(local), first_tag);
  }

  std::unique_ptr<Pipe> open_pipe(int rank) override {
    if (is_near(rank)) return local_->open_pipe(rank);
    piped_.insert(rank);
    return cluster::open_pipe(network_, rank, config_.staging_bytes);
  }
  void poll_pipes() override {
    if (!piped_.empty()) network_->poll();
  }

  // MPI offers nothing to sleep on, so a sleeper naps, and looks in between. Naps lengthen with the
  // wait, which they therefore prolong by a small fraction at most. Neighbours still wake it at
  // once.
  void sleep(std::chrono::nanoseconds timeout, const std::function<bool()>& still_idle) override {
    constexpr std::chrono::nanoseconds kShortestNap = 50us;
    constexpr std::chrono::nanoseconds kLongestNap = 4ms;
    constexpr int kNapsPerWait = 8;
    const Clock::time_point start = Clock::now();
    const bool resumed = start - timed_out_at_.load(std::memory_order_relaxed) < kShortestNap * 4;
    bool idle = true;
    for (std::chrono::nanoseconds waited{}; waited < timeout; waited = Clock::now() - start) {
      const auto nap =
          resumed ? kLongestNap : std::clamp(waited / kNapsPerWait, kShortestNap, kLongestNap);
      local_->sleep(std::min(nap, timeout - waited), [&] { return idle = still_idle(); });
      if (!idle) return;
    }
    if (timeout >= kLongestNap * kNapsPerWait) {
      timed_out_at_.store(Clock::now(), std::memory_order_relaxed);
    }
  }
  void wake() override { local_->wake(); }
  [[nodiscard]] bool oversubscribed() const override { return local_->oversubscribed(); }

  void leave(const Departure& departure) override {
    for (const std::weak_ptr<Link>& each : links_) {
      if (const std::shared_ptr<Link> link = each.lock()) link->say_farewell(departure);
    }
    end_pipes(departure);
    network_->close(departure.culprit == config_.placement.rank &&
                    departure.cause == Departure::Cause::kEnded);
    if (departure.cause == Departure::Cause::kSilent) network_->abandon();
    local_->leave(departure);
  }

  bool post(int rank, std::string_view note) override {
    return is_near(rank) ? local_->post(rank, note) : network_->post(rank, note);
  }
  std::vector<Note> collect() override {
    std::vector<Note> notes = local_->collect();
    std::ranges::move(network_->collect(), std::back_inserter(notes));
    return notes;
  }

 private:
  [[nodiscard]] bool is_near(int rank) const {
    return config_.hosts[rank] == config_.hosts[config_.placement.rank];
  }

  std::unique_ptr<Channel> span_hosts(const std::vector<int>& ranks, std::unique_ptr<Channel> local,
                                      int first_tag) {
    std::vector<int> hosts;
    hosts.reserve(ranks.size());
    for (const int rank : ranks) hosts.push_back(config_.hosts[rank]);
    const std::size_t self = std::ranges::find(ranks, config_.placement.rank) - ranks.begin();
    auto link = std::make_shared<Link>(network_, ranks, self, first_tag);
    std::erase_if(links_, [](const std::weak_ptr<Link>& each) { return each.expired(); });
    links_.push_back(link);
    return std::make_unique<ClusterChannel>(std::move(link), std::move(local), HostMap(hosts, self),
                                            config_.staging_bytes, eager_bytes_of_pair_);
  }

  [[nodiscard]] int first_tag_of_pairs() const {
    return network_->max_tag() - config_.placement.size * kTagsPerSet;
  }

  // No rank reuses a tag, so that no message of a removed set reaches a later one.
  int take_tags(std::span<const Reservation> by_member) {
    int first = free_tag_;
    for (const Reservation& each : by_member)
      first = std::max(first, static_cast<int>(each.free_tag));
    if (first > first_tag_of_pairs() - kTagsPerSet) {
      throw UsageError(
          fmt::format("this MPI allows a job {} process sets that span hosts, removed "
                      "ones included",
                      first / kTagsPerSet));
    }
    free_tag_ = first + kTagsPerSet;
    return first;
  }

  // Those who hear of it in the set of all ranks may also be waiting to receive from this one.
  void end_pipes(const Departure& departure) {
    const std::shared_ptr<Link> of_all = link_of_all_.lock();
    for (int rank = 0; rank < config_.placement.size; ++rank) {
      if (is_near(rank) || rank == departure.culprit) continue;
      if (piped_.erase(rank) > 0 || (of_all && of_all->has_told(rank))) {
        end_pipe(*network_, rank, departure);
      }
    }
  }

  Config config_;
  std::unique_ptr<Transport> local_;
  std::shared_ptr<PointToPoint> network_;
  std::size_t eager_bytes_of_pair_;
  std::vector<std::weak_ptr<Link>> links_;
  std::weak_ptr<Link> link_of_all_;
  /// The ranks on other hosts to which a pipe is open.
  std::set<int> piped_;
  int free_tag_ = kPipeTag + 1;
  std::atomic<Clock::time_point> timed_out_at_;
};

}  // namespace

std::unique_ptr<Transport> make_transport(const Config& config, std::unique_ptr<Transport> local,
                                          std::shared_ptr<PointToPoint> network,
                                          std::size_t eager_bytes_of_pair) {
  return std::make_unique<ClusterTransport>(config, std::move(local), std::move(network),
                                            eager_bytes_of_pair);
}

}  // namespace roundel::cluster

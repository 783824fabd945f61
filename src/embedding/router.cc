#include "embedding/router.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"
#include "embedding/alltoall.h"
#include "roundel/errors.h"

namespace roundel::embedding {
namespace {

constexpr std::size_t kFloatsPerLine = kCacheLine / sizeof(float);

std::size_t columns_of(const RankPlan& rank, const std::vector<Lookup>& lookups) {
  std::size_t columns = 0;
  for (const Lookup& lookup : lookups) columns += rank.shards[lookup.shard].columns;
  return columns;
}

float* expect(const Buffer& buffer, const Splits& splits, std::size_t count) {
  if (count != total_of(splits)) throw UsageError("the ranks disagree on the plan or on the batch");
  return buffer.data();
}

}  // namespace

Router::Router(Group group, const Plan& plan, const std::string& name)
    : group_(std::move(group)),
      plan_(plan),
      rank_(static_cast<std::size_t>(group_.rank())),
      ids_(group_, plan, name + ".ids"),
      outputs_name_(name + ".outputs"),
      gradients_name_(name + ".gradients"),
      samples_(plan.ranks.size()),
      for_others_splits_(plan.ranks.size()),
      from_others_splits_(plan.ranks.size()) {
  if (std::cmp_not_equal(plan.ranks.size(), group_.size())) {
    throw UsageError("the plan is for another number of ranks than the group has");
  }
  const auto add_pieces = [&](std::size_t owner, const std::vector<Lookup>& lookups) {
    for (const Lookup& lookup : lookups) {
      const Shard& shard = plan.ranks[owner].shards[lookup.shard];
      pieces_.push_back({.input = lookup.input,
                         .owner = owner,
                         .first_column = shard.first_column,
                         .columns = shard.columns,
                         .adds = shard.first_row > 0});
    }
  };
  for (std::size_t owner = 0; owner < plan.ranks.size(); ++owner) {
    add_pieces(owner, plan.ranks[owner].lookups);
  }
  add_pieces(rank_, mine().replica_lookups);
  for (const Lookup& lookup : mine().lookups) {
    jobs_.insert(jobs_.end(), plan.ranks.size(), {.shard = lookup.shard, .bags = {}});
  }
  for (const Lookup& lookup : mine().replica_lookups) {
    jobs_.push_back({.shard = lookup.shard, .bags = {}});
  }
}

std::size_t Router::floats_needed(const Plan& plan, std::size_t rank, std::size_t batch) {
  const RankPlan& own = plan.ranks[rank];
  std::size_t received = columns_of(own, own.replica_lookups);
  for (const RankPlan& owner : plan.ranks) {
    if (&owner != &own) received += columns_of(owner, owner.lookups);
  }
  return batch * columns_of(own, own.lookups) + divide_up(batch, plan.ranks.size()) * received;
}

void Router::begin(std::span<const std::size_t> samples) {
  std::ranges::copy(samples, samples_.begin());
  const std::size_t own_samples = samples[rank_];
  const std::size_t columns = columns_of(mine(), mine().lookups);
  for (std::size_t rank = 0; rank < samples.size(); ++rank) {
    if (rank == rank_) continue;
    const RankPlan& other = plan_.ranks[rank];
    for_others_splits_[rank] = static_cast<std::int64_t>(samples[rank] * columns);
    from_others_splits_[rank] =
        static_cast<std::int64_t>(own_samples * columns_of(other, other.lookups));
  }
  float* outgoing = for_others_.reserve(total_of(for_others_splits_));
  float* incoming = from_others_.reserve(total_of(from_others_splits_));
  own_.reserve(own_samples * (columns + columns_of(mine(), mine().replica_lookups)));

  const auto take = [&](float*& cursor, std::size_t count, std::size_t width) {
    return std::exchange(cursor, cursor + count * width);
  };
  float* own = own_.data();
  for (Piece& piece : pieces_) {
    piece.values = take(piece.owner == rank_ ? own : incoming, own_samples, piece.columns);
  }
  own = own_.data();
  for (std::size_t rank = 0; rank < samples.size(); ++rank) {
    for (std::size_t lookup = 0; lookup < mine().lookups.size(); ++lookup) {
      Job& next = job(lookup, rank);
      next.pooled =
          take(rank == rank_ ? own : outgoing, samples[rank], mine().shards[next.shard].columns);
    }
  }
  for (Job& next : std::span(jobs_).last(mine().replica_lookups.size())) {
    next.pooled = take(own, own_samples, mine().shards[next.shard].columns);
  }
}

void Router::assign(std::span<const Bags> bags) {
  for (std::size_t i = 0; i < jobs_.size(); ++i) jobs_[i].bags = bags[i];
}

void Router::send_outputs() {
  if (samples_.size() == 1) return;
  alltoall_flat(
      group_, outputs_name_, for_others_.data(), DType::kFloat32, for_others_splits_,
      [this](std::size_t count) { return expect(from_others_, from_others_splits_, count); });
}

void Router::return_gradients() {
  if (samples_.size() == 1) return;
  alltoall_flat(
      group_, gradients_name_, from_others_.data(), DType::kFloat32, from_others_splits_,
      [this](std::size_t count) { return expect(for_others_, for_others_splits_, count); });
}

void Router::read(std::size_t sample, std::span<const std::size_t> starts, float* row) const {
  const bool more = sample + 1 < samples_[rank_];
  for (const Piece& piece : pieces_) {
    const float* values = piece.values + sample * piece.columns;
    float* place = row + starts[piece.input] + piece.first_column;
    if (piece.adds) {
      for (std::size_t i = 0; i < piece.columns; ++i) place[i] += values[i];
    } else {
      std::memcpy(place, values, piece.columns * sizeof(float));
    }
    // There are more pieces than the processor can follow by itself.
    for (std::size_t i = 0; more && i < piece.columns; i += kFloatsPerLine) {
      __builtin_prefetch(values + piece.columns + i, 0, 2);
    }
  }
}

void Router::write(std::size_t sample, std::span<const std::size_t> starts,
                   const float* row) const {
  for (const Piece& piece : pieces_) {
    std::memcpy(piece.values + sample * piece.columns,
                row + starts[piece.input] + piece.first_column, piece.columns * sizeof(float));
  }
}

}  // namespace roundel::embedding

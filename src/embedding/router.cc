#include "embedding/router.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "roundel/errors.h"

namespace roundel::embedding {
namespace {

constexpr std::size_t kFloatsPerLine = kCacheLine / sizeof(float);

std::size_t columns_of(const RankPlan& rank, const std::vector<Lookup>& lookups) {
  std::size_t columns = 0;
  for (const Lookup& lookup : lookups) columns += rank.shards[lookup.shard].columns;
  return columns;
}

std::size_t total(const Splits& splits) {
  return static_cast<std::size_t>(std::reduce(splits.begin(), splits.end()));
}

float* expect(const Buffer& buffer, const Splits& splits, std::size_t count) {
  if (count != total(splits)) throw UsageError("the ranks disagree on the plan or on the batch");
  return buffer.data();
}

}  // namespace

void alltoall_flat(const Group& group, std::string name, const void* data, DType dtype,
                   const Splits& splits, const std::function<void*(std::size_t)>& allocate) {
  Request request{.collective = Collective::kAlltoall, .name = std::move(name)};
  request.operands.push_back({.input = data,
                              .dtype = dtype,
                              .shape = {static_cast<std::int64_t>(total(splits))},
                              .splits = splits});
  request.allocate = [&](std::size_t /*operand*/, const Shape& shape) {
    return allocate(element_count(shape));
  };
  group.run(std::move(request));
}

Router::Router(Group group, const Plan& plan, const std::string& name)
    : group_(std::move(group)),
      plan_(plan),
      rank_(static_cast<std::size_t>(group_.rank())),
      ids_name_(name + ".ids"),
      outputs_name_(name + ".outputs"),
      gradients_name_(name + ".gradients"),
      samples_(plan.ranks.size()),
      for_others_splits_(plan.ranks.size()),
      from_others_splits_(plan.ranks.size()),
      id_splits_(plan.ranks.size()) {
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
  float* outgoing = for_others_.reserve(total(for_others_splits_));
  float* incoming = from_others_.reserve(total(from_others_splits_));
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

void Router::use_replica_ids(std::span<const Bags> inputs) {
  const std::vector<Lookup>& lookups = mine().replica_lookups;
  const std::span<Job> jobs = std::span(jobs_).last(lookups.size());
  for (std::size_t i = 0; i < lookups.size(); ++i) jobs[i].bags = inputs[lookups[i].input];
}

void Router::use_ids(std::span<const Bags> inputs) {
  for (std::size_t lookup = 0; lookup < mine().lookups.size(); ++lookup) {
    std::size_t first = 0;
    for (std::size_t rank = 0; rank < samples_.size(); ++rank) {
      job(lookup, rank).bags = inputs[mine().lookups[lookup].input].slice(first, samples_[rank]);
      first += samples_[rank];
    }
  }
  use_replica_ids(inputs);
}

// For each of an owner's lookups: the offsets, from 0, and then the ids.
void Router::pack_ids(std::span<const Bags> inputs) {
  ids_out_.clear();
  for (std::size_t owner = 0; owner < samples_.size(); ++owner) {
    const std::size_t before = ids_out_.size();
    if (owner != rank_ && samples_[rank_] > 0) {
      for (const Lookup& lookup : plan_.ranks[owner].lookups) {
        const Bags& bags = inputs[lookup.input];
        const std::int32_t base = bags.offsets[0];
        for (std::size_t i = 0; i <= bags.samples; ++i) ids_out_.push_back(bags.offsets[i] - base);
        ids_out_.insert(ids_out_.end(), bags.ids + base, bags.ids + bags.offsets[bags.samples]);
      }
    }
    id_splits_[owner] = static_cast<std::int64_t>(ids_out_.size() - before);
  }
}

void Router::route_ids(std::span<const Bags> inputs) {
  if (samples_.size() > 1) {
    pack_ids(inputs);
    alltoall_flat(group_, ids_name_, ids_out_.data(), DType::kInt32, id_splits_,
                  [this](std::size_t count) {
                    ids_in_.resize(count + 1);  // Never null.
                    return ids_in_.data();
                  });
  }
  const std::int32_t* next = ids_in_.data();
  for (std::size_t rank = 0; rank < samples_.size(); ++rank) {
    const std::size_t samples = samples_[rank];
    for (std::size_t lookup = 0; lookup < mine().lookups.size(); ++lookup) {
      Bags& bags = job(lookup, rank).bags;
      if (rank == rank_) {
        bags = inputs[mine().lookups[lookup].input];
      } else if (samples == 0) {
        bags = {};
      } else {
        bags = {.ids = next + samples + 1, .offsets = next, .samples = samples};
        next = bags.ids + bags.id_count();
      }
    }
  }
  use_replica_ids(inputs);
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

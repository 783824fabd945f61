#include "embedding/id_router.h"

#include <utility>

#include "embedding/alltoall.h"

namespace roundel::embedding {

IdRouter::IdRouter(Group group, const Plan& plan, std::string name)
    : group_(std::move(group)),
      plan_(plan),
      rank_(static_cast<std::size_t>(group_.rank())),
      name_(std::move(name)),
      splits_(plan.ranks.size()) {}

std::span<const Bags> IdRouter::with_replicas(std::span<const Bags> inputs) {
  for (const Lookup& lookup : mine().replica_lookups) bags_.push_back(inputs[lookup.input]);
  return bags_;
}

std::span<const Bags> IdRouter::use(std::span<const std::size_t> samples,
                                    std::span<const Bags> inputs) {
  bags_.clear();
  for (const Lookup& lookup : mine().lookups) {
    std::size_t first = 0;
    for (const std::size_t count : samples) {
      bags_.push_back(inputs[lookup.input].slice(first, count));
      first += count;
    }
  }
  return with_replicas(inputs);
}

// For each of an owner's lookups: the offsets, from 0, and then the ids.
void IdRouter::pack(std::size_t samples, std::span<const Bags> inputs) {
  outgoing_.clear();
  for (std::size_t owner = 0; owner < splits_.size(); ++owner) {
    const std::size_t before = outgoing_.size();
    if (owner != rank_ && samples > 0) {
      for (const Lookup& lookup : plan_.ranks[owner].lookups) {
        const Bags& bags = inputs[lookup.input];
        const std::int32_t base = bags.offsets[0];
        for (std::size_t i = 0; i <= bags.samples; ++i) outgoing_.push_back(bags.offsets[i] - base);
        outgoing_.insert(outgoing_.end(), bags.ids + base, bags.ids + bags.offsets[bags.samples]);
      }
    }
    splits_[owner] = static_cast<std::int64_t>(outgoing_.size() - before);
  }
}

std::span<const Bags> IdRouter::route(std::span<const std::size_t> samples,
                                      std::span<const Bags> inputs) {
  if (samples.size() > 1) {
    pack(samples[rank_], inputs);
    alltoall_flat(group_, name_, outgoing_.data(), DType::kInt32, splits_,
                  [this](std::size_t count) {
                    incoming_.resize(count + 1);  // Never null.
                    return incoming_.data();
                  });
  }
  const std::vector<Lookup>& lookups = mine().lookups;
  bags_.assign(lookups.size() * samples.size(), {});
  const std::int32_t* next = incoming_.data();
  for (std::size_t rank = 0; rank < samples.size(); ++rank) {
    for (std::size_t lookup = 0; lookup < lookups.size(); ++lookup) {
      Bags& bags = bags_[lookup * samples.size() + rank];
      if (rank == rank_) {
        bags = inputs[lookups[lookup].input];
      } else if (samples[rank] > 0) {
        bags = {.ids = next + samples[rank] + 1, .offsets = next, .samples = samples[rank]};
        next = bags.ids + bags.id_count();
      }
    }
  }
  return with_replicas(inputs);
}

}  // namespace roundel::embedding

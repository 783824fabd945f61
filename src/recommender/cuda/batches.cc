#include "recommender/cuda/batches.h"

#include <algorithm>

#include <fmt/core.h>

#include "core/arithmetic.h"

namespace roundel::recommender::gpu {
namespace {

std::size_t expected_ids(const std::vector<embedding::Lookup>& lookups, std::size_t samples,
                         const Model::Options& options) {
  std::size_t ids = 0;
  for (const embedding::Lookup& lookup : lookups) ids += samples * options.hotness.at(lookup.input);
  return std::min(ids, kMaxIds);
}

}  // namespace

Batches::Batches(const Memory& memory, const Group& group, const embedding::Plan& plan,
                 std::size_t numerical_features, const Model::Options& options)
    : memory_(memory.sibling()),
      router_(group, plan, "tables.ids"),
      replicas_(plan.ranks[static_cast<std::size_t>(group.rank())].replica_lookups.size()),
      samples_by_rank_(plan.ranks.size()) {
  const embedding::RankPlan& mine = plan.ranks[static_cast<std::size_t>(group.rank())];
  const std::size_t own = divide_up(options.batch_size, plan.ranks.size());
  owned_ids_ = expected_ids(mine.lookups, options.batch_size, options);
  replicated_ids_ = expected_ids(mine.replica_lookups, own, options);
  const std::size_t offsets = mine.lookups.size() * options.batch_size + replicas_ * own + 2;
  make_room(own * (numerical_features + 1) + offsets + owned_ids_ + replicated_ids_);
}

void Batches::make_room(std::size_t words) {
  memory_.clear();
  for (Slot& slot : slots_) {
    slot.staged = memory_.pinned<Word>(words);
    slot.words = memory_.array<Word>(words);
    // The stream has yet to clear them.
    slot.released.emplace(memory_.device().stream());
  }
  slot_words_ = words;
}

Batches::Section Batches::add_parts(std::span<const embedding::Bags> bags, std::size_t start) {
  Section section{.offsets = start, .ids = start + 1};
  for (const embedding::Bags& each : bags) section.ids += each.samples;
  for (const embedding::Bags& each : bags) {
    parts_.push_back({.bags = each,
                      .offsets = start,
                      .ids = section.ids + section.count,
                      .first_offset = static_cast<Word>(section.count)});
    start += each.samples;
    section.count += each.id_count();
  }
  if (section.count > kMaxIds) {
    throw UsageError(
        fmt::format("a batch has {} ids for one GPU, and may have {}; use a smaller one",
                    section.count, kMaxIds));
  }
  return section;
}

Batch Batches::upload(const Input& input, embedding::ThreadPool& pool) {
  input.count_samples(samples_by_rank_);
  const std::span<const embedding::Bags> bags = input.data_parallel
                                                    ? router_.route(samples_by_rank_, input.bags)
                                                    : router_.use(samples_by_rank_, input.bags);
  const auto& [numerical, labels] = input.samples;
  parts_.clear();
  const Section owned =
      add_parts(bags.first(bags.size() - replicas_), numerical.size() + labels.size());
  const Section replicated = add_parts(bags.last(replicas_), owned.ids + owned.count);
  const std::size_t words = replicated.ids + replicated.count;
  if (words > slot_words_) make_room(words + words / 4);

  const Device& device = memory_.device();
  slots_[latest_].released.emplace(device.stream());
  latest_ = 1 - latest_;
  const Slot& slot = slots_[latest_];
  if (slot.released) slot.released->wait();

  Word* const staged = slot.staged.host;
  pool.run(parts_.size() + 1, [&](std::size_t task, std::size_t /*thread*/) {
    if (task == 0) {
      auto* floats = reinterpret_cast<float*>(staged);
      std::ranges::copy(input.samples.labels,
                        std::ranges::copy(input.samples.numerical, floats).out);
    } else if (const Part& part = parts_[task - 1]; part.bags.samples > 0) {
      const Word first = part.bags.offsets[0];
      std::transform(part.bags.offsets, part.bags.offsets + part.bags.samples,
                     staged + part.offsets,
                     [shift = part.first_offset - first](Word offset) { return offset + shift; });
      std::copy_n(part.bags.ids + first, part.bags.id_count(), staged + part.ids);
    }
  });
  for (const Section& each : {owned, replicated})
    staged[each.ids - 1] = static_cast<Word>(each.count);
  cuda::api().cuMemcpyHtoDAsync_v2(slot.words, staged, words * sizeof(Word),
                                   cuda::handle_of(device.copy_stream()));
  cuda::Event(device.copy_stream()).hold_back(device.stream());

  const auto ids_of = [&](const Section& section, std::size_t samples) {
    return kernels::Ids{slot.words + section.offsets, slot.words + section.ids, samples,
                        section.count};
  };
  const auto* floats = reinterpret_cast<const float*>(slot.words);
  return {.samples_by_rank = samples_by_rank_,
          .samples = labels.size(),
          .numerical = floats,
          .labels = floats + numerical.size(),
          .owned = ids_of(owned, input.global_size),
          .replicated = ids_of(replicated, labels.size())};
}

}  // namespace roundel::recommender::gpu

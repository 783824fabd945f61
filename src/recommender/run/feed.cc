#include "recommender/run/feed.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace roundel::recommender {
namespace {

std::vector<std::size_t> inputs_of(const std::vector<embedding::Lookup>& lookups) {
  std::vector<std::size_t> inputs(lookups.size());
  std::ranges::transform(lookups, inputs.begin(), &embedding::Lookup::input);
  return inputs;
}

}  // namespace

Feed::Feed(const data::Dataset& dataset, data::Split split, std::size_t batch_size,
           const embedding::Plan& plan, std::size_t rank, bool data_parallel,
           const std::optional<Part>& part)
    : samples_(dataset.source(split, batch_size)->samples()) {
  if (part) {
    const std::size_t held_out = part->sampling.held_out(samples_);
    samples_ = part->held_out ? held_out : samples_ - held_out;
  }
  batch_size_ = std::clamp<std::size_t>(samples_, 1, batch_size);
  if (part && !part->held_out) epoch_stride_ = samples_ / batch_size_;

  const data::FeatureSpec& spec = dataset.spec();
  const auto open_source = [&] {
    auto source = dataset.source(split, batch_size);
    if (!part) return source;
    if (part->held_out) return open_held_out(std::move(source), spec, part->sampling);
    return open_epochs(std::move(source), spec, part->sampling, epoch_stride_ * batch_size_);
  };
  const data::Share own{.index = rank, .count = plan.ranks.size()};
  const auto open = [&](const std::vector<std::size_t>& features, data::Share ids) {
    readers_.emplace_back(open_source(), spec.numerical.size(), batch_size_,
                          data::Selection{.features = features, .ids = ids, .dense = own});
    features_.push_back(features);
  };
  if (data_parallel) {
    std::vector<std::size_t> all(plan.input_tables.size());
    std::iota(all.begin(), all.end(), 0);
    open(all, own);
  } else {
    const embedding::RankPlan& mine = plan.ranks[rank];
    open(inputs_of(mine.lookups), {});
    if (!mine.replica_lookups.empty()) open(inputs_of(mine.replica_lookups), own);
  }
  input_.bags.resize(plan.input_tables.size());
  input_.data_parallel = data_parallel;
}

const Input& Feed::get(std::size_t index, std::size_t epoch) {
  for (data::BatchReader& reader : readers_) prefetchers_.emplace_back(std::move(reader));
  readers_.clear();
  for (std::size_t source = 0; source < prefetchers_.size(); ++source) {
    const data::Batch& batch = prefetchers_[source].get(epoch * epoch_stride_ + index);
    input_.global_size = batch.global_size;
    input_.samples = {.numerical = batch.numerical, .labels = batch.labels};
    for (std::size_t i = 0; i < batch.features.size(); ++i) {
      input_.bags[features_[source][i]] = {.ids = batch.features[i].ids.data(),
                                           .offsets = batch.features[i].offsets.data(),
                                           .samples = batch.id_samples.count};
    }
  }
  return input_;
}

}  // namespace roundel::recommender

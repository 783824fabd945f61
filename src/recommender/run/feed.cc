#include "recommender/run/feed.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace roundel::recommender {
namespace {

std::vector<std::size_t> inputs_of(const std::vector<embedding::Lookup>& lookups) {
  std::vector<std::size_t> inputs(lookups.size());
  std::ranges::transform(lookups, inputs.begin(), &embedding::Lookup::input);
  return inputs;
}

}  // namespace

Feed::Feed(const data::Dataset& dataset, data::Split split, const embedding::Plan& plan,
           std::size_t rank, const Options& options)
    : samples_(dataset.source(split, options.batch_size)->samples()) {
  const std::size_t batch_size = options.batch_size;
  const std::optional<Part>& part = options.part;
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
  const auto add_reader = [&](std::vector<std::size_t> features, data::Share ids) {
    const auto dense = readers_.empty() ? std::optional(own) : std::nullopt;
    readers_.emplace_back(open_source(), spec.numerical.size(), batch_size_,
                          data::Selection{.features = features, .ids = ids, .dense = dense});
    features_.push_back(std::move(features));
  };
  const auto open = [&](const std::vector<std::size_t>& features, data::Share ids) {
    // Each reader of a sampling would shuffle a window of its own.
    const std::size_t count = part ? 0 : std::min(options.readers - 1, features.size());
    if (count == 0) return add_reader(features, ids);
    if (readers_.empty()) add_reader({}, ids);
    for (std::size_t reader = 0; reader < count; ++reader) {
      const data::SampleRange range = data::Share{reader, count}.of(features.size());
      const auto share = std::span(features).subspan(range.begin, range.count);
      add_reader({share.begin(), share.end()}, ids);
    }
  };
  if (options.data_parallel) {
    std::vector<std::size_t> all(plan.input_tables.size());
    std::iota(all.begin(), all.end(), 0);
    open(all, own);
  } else {
    const embedding::RankPlan& mine = plan.ranks[rank];
    open(inputs_of(mine.lookups), {});
    if (!mine.replica_lookups.empty()) open(inputs_of(mine.replica_lookups), own);
  }
  input_.bags.resize(plan.input_tables.size());
  input_.data_parallel = options.data_parallel;
}

const Input& Feed::get(std::size_t index, std::size_t epoch) {
  for (data::BatchReader& reader : readers_) prefetchers_.emplace_back(std::move(reader));
  readers_.clear();
  for (std::size_t source = 0; source < prefetchers_.size(); ++source) {
    const data::Batch& batch = prefetchers_[source].get(epoch * epoch_stride_ + index);
    input_.global_size = batch.global_size;
    if (source == 0) input_.samples = {.numerical = batch.numerical, .labels = batch.labels};
    for (std::size_t i = 0; i < batch.features.size(); ++i) {
      input_.bags[features_[source][i]] = {.ids = batch.features[i].ids.data(),
                                           .offsets = batch.features[i].offsets.data(),
                                           .samples = batch.id_samples.count};
    }
  }
  return input_;
}

}  // namespace roundel::recommender

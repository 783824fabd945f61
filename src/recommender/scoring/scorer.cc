#include "recommender/scoring/scorer.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <string>

#include "recommender/model/metrics.h"
#include "recommender/run/blueprint.h"
#include "recommender/run/footprint.h"
#include "recommender/run/job.h"

namespace roundel::recommender {
namespace {

/// All that the footprint needs to know: each row has one id for each table.
data::FeatureSpec one_hot_spec(const Architecture& architecture) {
  return {.categorical = std::vector<data::CategoricalFeature>(architecture.tables.size()),
          .numerical = std::vector<std::string>(architecture.numerical_features)};
}

}  // namespace

Scorer::Scorer(const Group& group, const Backend& backend, Checkpoint& checkpoint,
               const ScoringOptions& options, std::size_t threads, std::size_t batch)
    : group_(group), numerical_features_(checkpoint.manifest().architecture.numerical_features) {
  const Architecture& architecture = checkpoint.manifest().architecture;
  const auto ranks = static_cast<std::size_t>(group.size());
  Sharding sharding = checkpoint.manifest().sharding;
  sharding.cpu_offloading_threshold_gb =
      options.cpu_offloading_threshold_gb.value_or(sharding.cpu_offloading_threshold_gb);
  const Model::Options model_options{
      .trains = false,
      .train_tables = false,
      .threads = threads,
      .batch_size = batch,
      .hotness = std::vector<std::size_t>(architecture.tables.size(), 1),
      .offload_directory = options.offload_directory};
  embedding::Plan plan;
  agree(group, [&] { plan = make_plan(architecture.tables, ranks, plan_options(sharding)); });
  Console silent(1, std::nullopt);
  settle_plan({group, backend, architecture, one_hot_spec(architecture), model_options}, plan,
              silent);
  model_ = backend.make_model(architecture, plan, model_options, trace_);
  checkpoint.load(*model_);
  model_->prepare();

  ids_.resize(architecture.tables.size());
  input_.bags.resize(ids_.size());
  offsets_.resize(batch + 1);
  std::iota(offsets_.begin(), offsets_.end(), 0);
  no_labels_.resize(divide_up(batch, ranks));
}

void Scorer::lay_out(const EncodedRows& rows) {
  const auto rank = static_cast<std::size_t>(group_.rank());
  const embedding::Plan& plan = model_->plan();
  const data::SampleRange own =
      data::Share{.index = rank, .count = plan.ranks.size()}.of(rows.count);
  const auto gather = [&](const embedding::Lookup& lookup, data::SampleRange range) {
    std::vector<std::int32_t>& ids = ids_[lookup.input];
    ids.resize(range.count);
    for (std::size_t i = 0; i < range.count; ++i) {
      ids[i] = rows.ids[(range.begin + i) * ids_.size() + lookup.input];
    }
    input_.bags[lookup.input] = {
        .ids = ids.data(), .offsets = offsets_.data(), .samples = range.count};
  };
  for (const auto& lookup : plan.ranks[rank].lookups) gather(lookup, {.count = rows.count});
  for (const auto& lookup : plan.ranks[rank].replica_lookups) gather(lookup, own);
  input_.global_size = rows.count;
  input_.samples = {
      .numerical = std::span(rows.numerical)
                       .subspan(own.begin * numerical_features_, own.count * numerical_features_),
      .labels = std::span(no_labels_).first(own.count)};
}

std::span<const float> Scorer::score(EncodedRows& rows) {
  const bool is_alone = group_.size() == 1;
  std::array count{rows.count};
  if (!is_alone) group_.broadcast({view(count)}, {.name = "predict.count"});
  rows.count = count[0];
  if (rows.count == 0) return {};
  rows.numerical.resize(rows.count * numerical_features_);
  rows.ids.resize(rows.count * ids_.size());
  if (!is_alone) group_.broadcast({view(rows.numerical), view(rows.ids)}, {.name = "predict.rows"});

  lay_out(rows);
  model_->predict(input_);
  const Result all = group_.allgather({view(model_->logits())}, {.name = "predict.logits"});
  scores_.resize(rows.count);
  std::ranges::transform(all.outputs.front().values<float>(), scores_.begin(), sigmoid);
  return scores_;
}

}  // namespace roundel::recommender

#include "recommender/cpu/cpu_model.h"

#include <algorithm>
#include <array>

namespace roundel::recommender {

CpuModel::CpuModel(const Group& group, const Architecture& architecture,
                   const embedding::Plan& plan, const Options& options, Trace& trace)
    : Model(group, plan, options),
      trace_(trace),
      tables_(group, plan,
              {.planes = options.table_planes(), .offload_directory = options.offload_directory},
              pool()),
      dense_layers_(architecture, dense_options(options, plan.ranks.size()), tables_.router(),
                    pool()),
      dense_shards_(group, dense_layers_.parameters()),
      samples_by_rank_(plan.ranks.size()) {
  if (!options.keeps_state) return;
  const std::span<float> dense = dense_layers_.parameters().values();
  kept_parts_.push_back({dense, Buffer(dense.size())});
  for (const embedding::Table& table : tables_.tables()) {
    const embedding::Rows& rows = table.rows();
    const std::size_t size = rows.shard.size() * rows.planes;
    kept_parts_.push_back(
        {{rows.data, size},
         rows.shard.offloaded ? Buffer(size, options.offload_directory) : Buffer(size)});
  }
}

const Parameters& CpuModel::parameters() {
  dense_shards_.share_moments();
  return dense_layers_.parameters();
}

void CpuModel::prepare() {
  dense_layers_.refresh();
  for (const embedding::Table& table : tables_.tables()) table.expect_random_access();
}

void CpuModel::keep_state() {
  dense_shards_.share_moments();
  for (const KeptPart& part : kept_parts_) std::ranges::copy(part.present, part.kept.data());
}

void CpuModel::swap_state() {
  dense_shards_.share_moments();
  for (const KeptPart& part : kept_parts_) {
    std::swap_ranges(part.present.begin(), part.present.end(), part.kept.data());
  }
  prepare();
}

void CpuModel::look_up(const Input& input) {
  trace_.mark("wait for input");
  input.count_samples(samples_by_rank_);
  embedding::Router& router = tables_.router();
  router.begin(samples_by_rank_);
  if (input.data_parallel) {
    router.route_ids(input.bags);
    trace_.mark("exchange ids");
  } else {
    router.use_ids(input.bags);
  }
  tables_.look_up();
  trace_.mark("look up");
  router.send_outputs();
  trace_.mark("exchange embeddings");
}

double CpuModel::predict(const Input& input) {
  look_up(input);
  const double loss = sum_over_ranks(dense_layers_.predict(input.samples));
  trace_.mark("dense forward");
  return loss;
}

void CpuModel::train(const Input& input, const embedding::Update& dense,
                     const embedding::Update& sparse) {
  look_up(input);
  // Weighting by the global batch makes the sum over ranks the mean, however uneven their shares.
  std::array loss{
      dense_layers_.differentiate(input.samples, 1 / static_cast<float>(input.global_size))};
  trace_.mark("dense forward and backward");

  if (options().train_tables) tables_.router().return_gradients();
  trace_.mark("exchange gradients");
  const bool is_alone = group().size() == 1;
  const bool overlap = options().overlap && !is_alone;
  const ReduceOptions sum{.name = "loss", .op = ReduceOp::kSum};
  Pending summing = overlap ? group().allreduce_async({view(loss)}, sum) : Pending();
  Pending stepping = overlap ? group().start(dense_shards_.step(dense)) : Pending();
  if (options().train_tables) tables_.update(sparse);
  trace_.mark("update tables");
  if (overlap) {
    stepping.wait();
    summing.wait();
  } else if (is_alone) {
    dense_layers_.update(dense);
  } else {
    group().run(dense_shards_.step(dense));
    group().allreduce({view(loss)}, sum);
  }
  trace_.mark("update dense layers");
  if (!is_alone) dense_layers_.refresh();
  trace_.mark("pack dense layers");
  loss_ = loss[0];
}

}  // namespace roundel::recommender

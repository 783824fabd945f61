#include "recommender/cpu/model.h"

#include <array>
#include <cmath>
#include <utility>

#include "embedding/random.h"

namespace roundel::recommender {

Model::Model(const Group& group, const Architecture& architecture, embedding::Plan plan,
             const Options& options, Trace& trace)
    : group_(group),
      options_(options),
      trace_(trace),
      pool_(options.threads),
      tables_(group, std::move(plan),
              {.planes = options.table_planes(), .offload_directory = options.offload_directory},
              pool_),
      dense_layers_(architecture, options.for_dense_layers(tables_.plan().ranks.size()),
                    tables_.router(), pool_),
      samples_by_rank_(tables_.plan().ranks.size()) {}

void Model::randomize(std::uint64_t seed, bool zero_tables) {
  using embedding::random_bits;
  dense_layers_.parameters().randomize(random_bits(seed, 0), pool_);
  if (zero_tables) return;
  for (const embedding::Table& table : tables_.tables()) {
    const std::size_t index = table.rows().shard.table;
    const auto rows = static_cast<float>(tables_.plan().tables[index].rows);
    table.randomize(random_bits(seed, 1 + index), 1 / std::sqrt(rows), pool_);
  }
}

void Model::prepare() {
  dense_layers_.refresh();
  for (const embedding::Table& table : tables_.tables()) table.expect_random_access();
}

void Model::look_up(const Input& input) {
  trace_.mark("wait for input");
  const std::size_t ranks = samples_by_rank_.size();
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    samples_by_rank_[rank] = data::Share{.index = rank, .count = ranks}.of(input.global_size).count;
  }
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

double Model::predict(const Input& input) {
  look_up(input);
  std::array loss{dense_layers_.predict(input.samples)};
  if (group_.size() > 1) group_.allreduce({view(loss)}, {.name = "loss", .op = ReduceOp::kSum});
  trace_.mark("dense forward");
  return loss[0];
}

double Model::train(const Input& input, const embedding::Update& dense,
                    const embedding::Update& sparse) {
  look_up(input);
  // Weighting by the global batch makes the sum over ranks the mean, however uneven their shares.
  std::array loss{
      dense_layers_.differentiate(input.samples, 1 / static_cast<float>(input.global_size))};
  trace_.mark("dense forward and backward");

  const bool overlap = options_.overlap && group_.size() > 1;
  const auto reduction = [&] {
    return std::vector{view(dense_layers_.parameters().gradients()), view(loss)};
  };
  const ReduceOptions sum{.name = "gradients", .op = ReduceOp::kSum};
  if (options_.train_tables) tables_.router().return_gradients();
  trace_.mark("exchange gradients");
  Pending pending = overlap ? group_.allreduce_async(reduction(), sum) : Pending();
  if (options_.train_tables) tables_.update(sparse);
  trace_.mark("update tables");
  if (overlap) {
    pending.wait();
  } else if (group_.size() > 1) {
    group_.allreduce(reduction(), sum);
  }
  trace_.mark("allreduce");
  dense_layers_.update(dense);
  trace_.mark("update dense layers");
  return loss[0];
}

}  // namespace roundel::recommender

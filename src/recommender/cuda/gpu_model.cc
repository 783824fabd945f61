#include "recommender/cuda/gpu_model.h"

#include <algorithm>
#include <utility>

namespace roundel::recommender::gpu {
namespace {

using embedding::Layout;

std::size_t own_samples(const Model& model) {
  return divide_up(model.options().batch_size, model.plan().ranks.size());
}

std::size_t lanes_for(const embedding::Plan& plan, std::span<const std::size_t> starts) {
  std::size_t bits = 0;
  for (const embedding::RankPlan& rank : plan.ranks) {
    for (const embedding::Shard& shard : rank.shards) {
      bits |= shard.columns | shard.first_column | starts[shard.table];
    }
  }
  return bits % kernels::kLanes == 0 ? kernels::kLanes : 1;
}

bool needs_exchange(const embedding::Plan& plan) {
  const auto travels = [](Layout layout) { return layout != Layout::kReplicated; };
  return plan.ranks.size() > 1 && std::ranges::any_of(plan.layouts, travels);
}

/// What `embedding::gather_table` and its reverse show at once.
std::size_t transfer_floats(const embedding::Plan& plan) {
  std::size_t floats = 0;
  for (const embedding::TableShape table : plan.tables) {
    floats =
        std::max(floats, std::min(table.size(), round_up(embedding::kChunkFloats, table.width)));
  }
  return floats;
}

}  // namespace

GpuModel::GpuModel(Device& device, const Group& group, const Architecture& architecture,
                   const embedding::Plan& plan, const Options& options, Trace& trace,
                   MemoryUse* tally)
    : Model(group, plan, options),
      device_(device),
      trace_(trace),
      memory_(device, tally),
      layers_(architecture.layers()),
      batches_(memory_, group, this->plan(), architecture.numerical_features, options),
      dense_(memory_, architecture, options, own_samples(*this)),
      lanes_(lanes_for(plan, dense_.starts())),
      owned_(make_set(/*is_replicated=*/false)),
      replicas_(make_set(/*is_replicated=*/true)),
      transferred_(memory_.pinned<float>(transfer_floats(plan))),
      predicted_(memory_.pinned<float>(own_samples(*this) + 1).host),
      losses_(memory_.pinned<float>(losses_ready_.size()).host) {
  if (needs_exchange(plan)) {
    exchange_ = std::make_unique<Exchange>(
        memory_, group, plan,
        Exchange::Options{dense_.starts(), dense_.joined().element, lanes_, options.batch_size});
  }
  if (!options.keeps_state) return;
  kept_parts_.push_back({dense_.values(), memory_.array<float>(dense_.values().size())});
  for (std::size_t index = 0; index < mine().shards.size(); ++index) {
    const embedding::Shard& shard = mine().shards[index];
    const std::size_t size = shard.size() * options.table_planes();
    kept_parts_.push_back(
        {{shard_at(index).weights, size},
         shard.offloaded ? memory_.pinned<float>(size).gpu : memory_.array<float>(size)});
  }
}

const embedding::RankPlan& GpuModel::mine() const {
  return plan().ranks[static_cast<std::size_t>(group().rank())];
}

const kernels::Shard& GpuModel::shard_at(std::size_t index) const {
  const std::size_t owned = owned_.shards().size();
  return index < owned ? owned_.shards()[index] : replicas_.shards()[index - owned];
}

// What does not travel is pooled straight into its place among the dense layers' inputs.
ShardSet GpuModel::make_set(bool is_replicated) {
  const bool travels = !is_replicated && needs_exchange(plan());
  std::vector<ShardSet::Member> members;
  std::size_t columns = 0;
  for (const embedding::Lookup& lookup : is_replicated ? mine().replica_lookups : mine().lookups) {
    const embedding::Shard& shard = mine().shards[lookup.shard];
    members.push_back({shard, travels ? columns : dense_.starts()[lookup.input]});
    columns += shard.columns;
  }
  return {memory_,
          members,
          {.planes = options().table_planes(),
           .lanes = lanes_,
           .trains = options().trains && options().train_tables,
           .is_replicated = is_replicated,
           .ids = is_replicated ? batches_.replicated_ids() : batches_.owned_ids()}};
}

const Parameters& GpuModel::parameters() {
  if (!parameters_) parameters_.emplace(layers_, options().dense_planes());
  if (std::exchange(parameters_are_stale_, false)) {
    cuda::download(device_.stream(), dense_.values().data(), parameters_->values().data(),
                   dense_.values().size_bytes());
  }
  return *parameters_;
}

void GpuModel::prepare() {
  memory_.upload<float>(parameters().values(), dense_.values().data());
  dense_.refresh();
}

kernels::Copy GpuModel::copy_out(std::size_t table, std::size_t plane, std::size_t first,
                                 std::size_t floats) const {
  const auto found = std::ranges::find(mine().shards, table, &embedding::Shard::table);
  const kernels::Shard& shard = shard_at(static_cast<std::size_t>(found - mine().shards.begin()));
  const std::size_t stride = options().table_planes() * shard.columns;
  return {.from = {shard.weights + first * stride + plane * shard.columns, stride},
          .to = {transferred_.gpu, shard.columns},
          .rows = floats / shard.columns,
          .columns = shard.columns};
}

void GpuModel::gather_table(std::size_t table, std::size_t plane,
                            const embedding::RowVisitor& consume) {
  const auto load = [&](std::size_t first, std::span<float> rows) {
    device_.launch(copy_out(table, plane, first, rows.size()));
    device_.wait();
    std::copy_n(transferred_.host, rows.size(), rows.data());
  };
  embedding::gather_table({.group = group(), .plan = plan(), .table = table}, load, consume);
}

void GpuModel::scatter_table(std::size_t table, std::size_t plane,
                             const embedding::RowVisitor& produce) {
  const auto store = [&](std::size_t first, std::span<float> rows) {
    std::ranges::copy(rows, transferred_.host);
    kernels::Copy copy = copy_out(table, plane, first, rows.size());
    std::swap(copy.from, copy.to);
    device_.launch(copy);
    device_.wait();
  };
  embedding::scatter_table({.group = group(), .plan = plan(), .table = table}, produce, store);
}

void GpuModel::randomize_shard(std::size_t shard, std::uint64_t key, float bound) {
  device_.launch(kernels::DrawShard{shard_at(shard), options().table_planes(), key, bound});
}

void GpuModel::randomize_on_first_update(std::uint64_t key, float bound) {
  for (ShardSet* set : {&owned_, &replicas_}) set->randomize_on_first_update({key, bound});
}

void GpuModel::freeze(std::size_t table) {
  for (ShardSet* set : {&owned_, &replicas_}) set->freeze(table);
}

void GpuModel::keep_state() {
  for (const auto& [present, kept] : kept_parts_) {
    device_.launch(kernels::Copy{
        .from = {present.data(), 1}, .to = {kept, 1}, .rows = present.size(), .columns = 1});
  }
}

void GpuModel::swap_state() {
  for (const auto& [present, kept] : kept_parts_) {
    device_.launch(kernels::Swap{present.data(), kept, present.size()});
  }
  dense_.refresh();
  parameters_are_stale_ = true;
}

void GpuModel::download(const float* from, float* to, std::size_t count) const {
  if (count == 0) return;
  cuda::api().cuMemcpyDtoHAsync_v2(to, from, count * sizeof(float),
                                   cuda::handle_of(device_.stream()));
}

// A trace is to show the GPU's time, and not how long it takes to queue the work.
void GpuModel::mark(const char* phase) {
  if (trace_.is_recording()) device_.wait();
  trace_.mark(phase);
}

Batch GpuModel::forward(const Input& input) {
  const Batch batch = batches_.upload(input, pool());
  mark("wait for input");
  if (exchange_) {
    owned_.pool(batch.owned, exchange_->pooled());
    mark("look up");
    exchange_->send_pooled(batch);
  }
  dense_.forward_bottom(batch);
  mark("bottom forward");
  replicas_.pool(batch.replicated, dense_.joined());
  if (exchange_) {
    exchange_->receive_pooled(batch, dense_.joined());
    mark("exchange embeddings");
  } else {
    owned_.pool(batch.owned, dense_.joined());
    mark("look up");
  }
  // Weighting by the global batch makes the sum over ranks the mean, however uneven their shares.
  dense_.forward_top(batch, 1 / static_cast<float>(input.global_size));
  mark("top forward");
  return batch;
}

double GpuModel::predict(const Input& input) {
  const std::size_t samples = forward(input).samples;
  download(dense_.logits(), predicted_, samples);
  download(dense_.loss(), predicted_ + samples, 1);
  device_.wait();
  logits_ = {predicted_, samples};
  return sum_over_ranks(predicted_[samples]);
}

Pending GpuModel::start_allreduce() const {
  Request request{.name = "gradients", .op = ReduceOp::kSum};
  for (const std::span<float> sums : {dense_.gradients(), replicas_.sums()}) {
    if (sums.empty()) continue;
    request.operands.push_back(
        {.input = sums.data(), .output = sums.data(), .shape = {std::ssize(sums)}});
  }
  return device_.start(group(), std::move(request));
}

void GpuModel::train(const Input& input, const embedding::Update& dense,
                     const embedding::Update& sparse) {
  const Batch batch = forward(input);
  const bool trains_tables = options().train_tables;
  dense_.backward_top();
  mark("top backward");
  if (trains_tables && exchange_) exchange_->send_gradients(batch, dense_.joined_gradient());
  dense_.backward_bottom();
  mark("bottom backward");
  if (trains_tables) replicas_.sum_gradients(batch.replicated, dense_.joined_gradient());
  Pending pending = group().size() > 1 ? start_allreduce() : Pending();
  if (trains_tables && exchange_) {
    exchange_->receive_gradients();
    mark("exchange gradients");
    owned_.update(batch.owned, exchange_->pooled(), sparse);
  } else if (trains_tables) {
    owned_.update(batch.owned, dense_.joined_gradient(), sparse);
  }
  mark("update tables");
  if (group().size() > 1) pending.wait();
  mark("allreduce");
  replicas_.update_from_sums(sparse);
  dense_.update(dense);
  parameters_are_stale_ = true;
  mark("update dense layers");

  const std::size_t slot = steps_started_++ % losses_ready_.size();
  download(dense_.loss(), losses_ + slot, 1);
  losses_ready_[slot].emplace(device_.stream());
}

double GpuModel::take_loss() {
  const std::size_t slot = losses_taken_++ % losses_ready_.size();
  if (const auto& ready = losses_ready_[slot]) ready->wait();
  return losses_[slot];
}

}  // namespace roundel::recommender::gpu

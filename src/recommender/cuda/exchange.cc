#include "recommender/cuda/exchange.h"

#include <cstdint>
#include <utility>

#include "core/arithmetic.h"
#include "embedding/alltoall.h"

namespace roundel::recommender::gpu {

using embedding::total_of;

Exchange::Exchange(Memory& memory, Group group, const embedding::Plan& plan, const Options& options)
    : device_(memory.device()),
      group_(std::move(group)),
      as_owner_(plan.ranks.size()),
      as_consumer_(plan.ranks.size()) {
  // A strip has several sources if its table is cut by rows.
  std::vector<std::vector<kernels::Source>> by_strip;
  std::uint32_t earlier = 0;
  for (const embedding::RankPlan& owner : plan.ranks) {
    std::uint32_t columns = 0;
    for (const embedding::Lookup& lookup : owner.lookups) {
      columns += static_cast<std::uint32_t>(owner.shards[lookup.shard].columns);
    }
    std::uint32_t column = 0;
    for (const embedding::Lookup& lookup : owner.lookups) {
      const embedding::Shard& shard = owner.shards[lookup.shard];
      const std::size_t first = (options.starts[lookup.input] + shard.first_column) / options.lanes;
      const std::size_t end = first + shard.columns / options.lanes;
      if (by_strip.size() < end) by_strip.resize(end);
      for (std::size_t strip = first; strip < end; ++strip) {
        by_strip[strip].push_back({earlier, columns, column});
        column += static_cast<std::uint32_t>(options.lanes);
      }
    }
    columns_.push_back(columns);
    earlier += columns;
  }
  std::vector<std::uint32_t> starts{0};
  std::vector<kernels::Source> sources;
  for (const auto& each : by_strip) {
    sources.insert(sources.end(), each.begin(), each.end());
    starts.push_back(static_cast<std::uint32_t>(sources.size()));
  }
  const std::size_t own_samples = divide_up(options.batch_size, plan.ranks.size());
  pooled_ = memory.matrix(options.batch_size, columns_[static_cast<std::size_t>(group_.rank())],
                          options.element);
  route_.exchanged = memory.matrix(own_samples, earlier, options.element).data;
  route_.starts = memory.copy_of(starts);
  route_.sources = memory.copy_of(sources);
  route_.strips = by_strip.size();
  route_.lanes = options.lanes;
}

void Exchange::start(const char* name, const void* from, const Splits& splits, void* to,
                     std::size_t expected) {
  Request request{.collective = Collective::kAlltoall, .name = name};
  request.operands.push_back(
      {.input = from,
       .dtype = pooled_.element == Element::kFloat32 ? DType::kFloat32 : DType::kBfloat16,
       .shape = {static_cast<std::int64_t>(total_of(splits))},
       .splits = splits});
  request.allocate = [to, expected](std::size_t /*operand*/, const Shape& shape) {
    if (element_count(shape) == expected) return to;
    throw UsageError("the ranks disagree on the plan or on the batch");
  };
  pending_ = device_.start(group_, std::move(request));
}

void Exchange::route(const Batch& batch, const Matrix& joined, bool backward) {
  route_.joined = joined;
  route_.rows = batch.samples;
  route_.backward = backward;
  device_.launch(route_);
}

void Exchange::send_pooled(const Batch& batch) {
  for (std::size_t rank = 0; rank < columns_.size(); ++rank) {
    as_owner_[rank] = static_cast<std::int64_t>(batch.samples_by_rank[rank] * pooled_.stride);
    as_consumer_[rank] = static_cast<std::int64_t>(batch.samples * columns_[rank]);
  }
  start("tables.outputs", pooled_.data, as_owner_, route_.exchanged, total_of(as_consumer_));
}

void Exchange::receive_pooled(const Batch& batch, const Matrix& joined) {
  pending_.wait();
  route(batch, joined, /*backward=*/false);
}

void Exchange::send_gradients(const Batch& batch, const Matrix& joined_gradient) {
  route(batch, joined_gradient, /*backward=*/true);
  start("tables.gradients", route_.exchanged, as_consumer_, pooled_.data, total_of(as_owner_));
}

}  // namespace roundel::recommender::gpu

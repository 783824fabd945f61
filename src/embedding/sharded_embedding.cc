#include "embedding/sharded_embedding.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "embedding/random.h"

namespace roundel::embedding {

ShardedEmbedding::ShardedEmbedding(Group group, Plan plan, const Storage& storage, ThreadPool& pool)
    : group_(std::move(group)),
      plan_(std::move(plan)),
      pool_(pool),
      router_(group_, plan_, "tables"),
      frozen_(plan_.tables.size()),
      groups_(pool.threads()) {
  const std::vector<Shard>& shards = plan_.ranks[static_cast<std::size_t>(group_.rank())].shards;
  for (const Shard& shard : shards) {
    if (plan_.layouts[shard.table] == Layout::kReplicated) {
      replicas_.push_back({.shard = tables_.size()});
    }
    tables_.emplace_back(shard, storage);
  }
  contributions_.resize(shards.size());
  largest_first_.resize(shards.size());
  std::iota(largest_first_.begin(), largest_first_.end(), 0);
  std::ranges::sort(largest_first_, std::greater(),
                    [&](std::size_t i) { return shards[i].size(); });
}

void ShardedEmbedding::randomize_on_first_update(std::uint64_t key, float bound) {
  first_key_ = key;
  first_bound_ = bound;
}

void ShardedEmbedding::look_up() {
  const std::span<const Router::Job> jobs = router_.jobs();
  if (jobs.empty()) return;
  // Whole jobs are best, since a table's frequent rows then stay in one core's cache.
  const std::size_t parts = divide_up(8 * pool_.threads(), jobs.size());
  pool_.run(jobs.size() * parts, [&](std::size_t task, std::size_t /*thread*/) {
    const Router::Job& job = jobs[task / parts];
    const Rows& rows = tables_[job.shard].rows();
    const std::size_t first = share_begin(job.bags.samples, parts, task % parts);
    const std::size_t end = share_begin(job.bags.samples, parts, task % parts + 1);
    pool(rows, job.bags.slice(first, end - first), job.pooled + first * rows.shard.columns);
  });
}

void ShardedEmbedding::update(const Update& update) {
  if (tables_.empty()) return;
  for (auto& list : contributions_) list.clear();
  for (const Router::Job& job : router_.jobs()) {
    contributions_[job.shard].push_back({.bags = job.bags, .gradients = job.pooled});
  }
  if (!replicas_.empty()) combine_replica_gradients();

  const std::size_t classes = std::bit_ceil(divide_up(2 * pool_.threads() - 1, tables_.size()));
  pool_.run(tables_.size() * classes, [&](std::size_t task, std::size_t thread) {
    const std::size_t shard = largest_first_[task / classes];
    const Rows& rows = tables_[shard].rows();
    if (frozen_[rows.shard.table]) return;
    groups_[thread].build(contributions_[shard], rows.shard,
                          {.index = static_cast<std::uint32_t>(task % classes),
                           .count = static_cast<std::uint32_t>(classes)});
    if (first_bound_ > 0) {
      tables_[shard].randomize_unused(groups_[thread], random_bits(first_key_, rows.shard.table),
                                      first_bound_);
    }
    update_rows(rows, groups_[thread], update);
  });
}

// Every rank gets the same rows and sums in the same order, so the replicas stay equal to the bit.
void ShardedEmbedding::combine_replica_gradients() {
  pool_.run(replicas_.size(), [&](std::size_t task, std::size_t thread) {
    Replica& replica = replicas_[task];
    const Shard& shard = tables_[replica.shard].rows().shard;
    RowGroups& groups = groups_[thread];
    groups.build(contributions_[replica.shard], shard);
    replica.rows.resize(groups.size());
    // Rounded up, so that a few more rows than ever before seldom mean a new buffer.
    replica.sums.reserve(std::bit_ceil(groups.size()) * shard.columns);
    sum_gradients(groups, shard.columns, replica.rows.data(), replica.sums.data());
  });

  Request request{.collective = Collective::kAllgather, .name = "tables.replicas"};
  for (const Replica& replica : replicas_) {
    const auto columns = static_cast<std::int64_t>(tables_[replica.shard].rows().shard.columns);
    const std::int64_t count = std::ssize(replica.rows);
    request.operands.push_back(
        {.input = replica.rows.data(), .dtype = DType::kInt32, .shape = {count}});
    request.operands.push_back(
        {.input = replica.sums.data(), .dtype = DType::kFloat32, .shape = {count, columns}});
  }
  request.allocate = [this](std::size_t operand, const Shape& shape) -> void* {
    Replica& replica = replicas_[operand / 2];
    if (operand % 2 == 1) return replica.all_sums.reserve(std::bit_ceil(element_count(shape)));
    replica.count = element_count(shape);
    replica.all_rows.resize(replica.count + 1);  // Never null.
    return replica.all_rows.data();
  };
  group_.run(std::move(request));

  const std::size_t most = std::ranges::max_element(replicas_, {}, &Replica::count)->count;
  while (counting_.size() <= most) counting_.push_back(static_cast<std::int32_t>(counting_.size()));
  for (const Replica& replica : replicas_) {
    const Bags bags{
        .ids = replica.all_rows.data(), .offsets = counting_.data(), .samples = replica.count};
    contributions_[replica.shard].assign(1, {.bags = bags, .gradients = replica.all_sums.data()});
  }
}

}  // namespace roundel::embedding

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "embedding/plan.h"
#include "embedding/router.h"
#include "embedding/row_groups.h"
#include "embedding/table.h"
#include "embedding/thread_pool.h"
#include "roundel/group.h"

namespace roundel::embedding {

/// This rank's shards of a set of tables, with sum pooling and sparse updates. No dense gradient of
/// a table is ever formed, and the result does not depend on the plan beyond rounding.
class ShardedEmbedding {
 public:
  ShardedEmbedding(Group group, Plan plan, const Storage& storage, ThreadPool& pool);
  ShardedEmbedding(const ShardedEmbedding&) = delete;
  ShardedEmbedding& operator=(const ShardedEmbedding&) = delete;

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] const Plan& plan() const { return plan_; }
  /// As the rank's `shards` in the plan.
  [[nodiscard]] std::span<const Table> tables() const { return tables_; }
  [[nodiscard]] Router& router() { return router_; }

  /// From now on, a row that is all zero is drawn as `Table::randomize` would when it is first
  /// updated. So one that training never meets adds nothing to a sum. Table t has the key
  /// `random_bits(key, t)`.
  void randomize_on_first_update(std::uint64_t key, float bound);
  /// Leaves a table out of all updates.
  void freeze(std::size_t table) { frozen_[table] = true; }

  /// Fills the jobs of the router, once it has the ids.
  void look_up();
  /// Applies the gradients that the router has returned. Collective.
  void update(const Update& update);

 private:
  /// The summed gradients of a replica: this rank's, and then those of all ranks.
  struct Replica {
    std::size_t shard = 0;
    std::size_t count = 0;
    std::vector<std::int32_t> rows{};
    Buffer sums{};
    std::vector<std::int32_t> all_rows{};
    Buffer all_sums{};
  };

  void combine_replica_gradients();

  Group group_;
  Plan plan_;
  ThreadPool& pool_;
  std::vector<Table> tables_;
  Router router_;
  std::vector<bool> frozen_;  // By table.
  std::uint64_t first_key_ = 0;
  float first_bound_ = 0;

  std::vector<std::vector<Contribution>> contributions_;  // By shard.
  std::vector<std::size_t> largest_first_;
  std::vector<RowGroups> groups_;  // By thread.
  std::vector<Replica> replicas_;
  std::vector<std::int32_t> counting_;  // 0, 1, 2, ...: the offsets of bags of one id.
};

}  // namespace roundel::embedding

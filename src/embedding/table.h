#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

#include "embedding/buffer.h"
#include "embedding/plan.h"
#include "embedding/row_kernels.h"
#include "embedding/thread_pool.h"

namespace roundel::embedding {

struct Storage {
  /// See `planes_of`.
  std::size_t planes = 1;
  /// Where offloaded shards have their files.
  std::filesystem::path offload_directory = ".";
};

/// The weights and optimizer state of one shard. All start at zero.
class Table {
 public:
  Table(const Shard& shard, const Storage& storage);

  [[nodiscard]] const Rows& rows() const { return rows_; }

  /// Draws the weights uniformly from (-bound, bound). They depend on `key` and on their position
  /// in the whole table, not on how it is cut.
  void randomize(std::uint64_t key, float bound, ThreadPool& pool) const;
  /// Draws in the same way those rows of `groups` that are all zero.
  void randomize_unused(const RowGroups& groups, std::uint64_t key, float bound) const;
  /// Tells the system not to read ahead in an offloaded shard, once it has been filled in order.
  void expect_random_access() const;

 private:
  Buffer memory_;
  Rows rows_;
};

}  // namespace roundel::embedding

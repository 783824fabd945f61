#pragma once

// Work on the rows of a shard. Each column's result is the same however the table is cut by
// columns.

#include <cstddef>
#include <cstdint>

#include "embedding/bags.h"
#include "embedding/plan.h"
#include "embedding/row_groups.h"
#include "embedding/update.h"

namespace roundel::embedding {

/// A shard's memory. A row's planes lie side by side, so that an update misses the cache in one
/// place.
struct Rows {
  float* data = nullptr;
  Shard shard;
  std::size_t planes = 1;

  /// `row` counts from the shard's first.
  [[nodiscard]] float* at(std::size_t row, std::size_t plane = 0) const {
    return data + (row * planes + plane) * shard.columns;
  }
};

/// Draws the weights of some rows uniformly from (-bound, bound), by their position in the table.
void randomize(const Rows& rows, std::size_t first, std::size_t count, std::uint64_t key,
               float bound);

/// Writes the sum of each bag's rows, as [samples, columns]. Rows of other shards count as zero.
void pool(const Rows& rows, const Bags& bags, float* sums);

/// Updates each row of `groups` with the sum of its gradients, and touches no other.
void update_rows(const Rows& rows, const RowGroups& groups, const Update& update);

/// Writes the row of each group, and the sum of its gradients as [groups, columns].
void sum_gradients(const RowGroups& groups, std::size_t columns, std::int32_t* rows, float* sums);

/// Updates `count` weights, whose further planes each lie `plane_stride` floats on.
void update_dense(float* weights, std::size_t plane_stride, const float* gradients,
                  std::size_t count, const Update& update);

}  // namespace roundel::embedding

#include "embedding/table.h"

#include <sys/mman.h>

#include <algorithm>

#include "core/arithmetic.h"

namespace roundel::embedding {

Table::Table(const Shard& shard, const Storage& storage)
    : memory_(shard.offloaded ? Buffer(shard.size() * storage.planes, storage.offload_directory)
                              : Buffer(shard.size() * storage.planes)),
      rows_{.data = memory_.data(), .shard = shard, .planes = storage.planes} {}

void Table::randomize(std::uint64_t key, float bound, ThreadPool& pool) const {
  // Several huge pages, so that threads seldom fault on the same one.
  constexpr std::size_t kWeightsPerTask = std::size_t{1} << 22;
  const std::size_t rows = rows_.shard.rows;
  const std::size_t step = divide_up(kWeightsPerTask, rows_.shard.columns);
  pool.run(divide_up(rows, step), [&](std::size_t task, std::size_t /*thread*/) {
    embedding::randomize(rows_, task * step, std::min(step, rows - task * step), key, bound);
  });
}

void Table::randomize_unused(const RowGroups& groups, std::uint64_t key, float bound) const {
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const std::size_t row = groups.uses()[groups.starts()[group]].row;
    const float* weights = rows_.at(row);
    if (std::all_of(weights, weights + rows_.shard.columns, [](float w) { return w == 0; })) {
      embedding::randomize(rows_, row, 1, key, bound);
    }
  }
}

void Table::expect_random_access() const {
  if (rows_.shard.offloaded) madvise(memory_.data(), memory_.size() * sizeof(float), MADV_RANDOM);
}

}  // namespace roundel::embedding

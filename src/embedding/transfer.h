#pragma once

// Moves whole tables between their shards and rank 0, a few megabytes at a time. No rank ever holds
// more than its own shards, and the ranks need share no file system. All calls are collective.

#include <cstddef>
#include <functional>
#include <span>

#include "embedding/sharded_embedding.h"

namespace roundel::embedding {

/// Gets consecutive whole rows of a table, in order, on rank 0 alone.
using RowVisitor = std::function<void(std::span<float> rows)>;

/// Gets consecutive rows of this rank's shard. `first` counts from the shard's first row.
using ShardVisitor = std::function<void(std::size_t first, std::span<float> rows)>;

inline constexpr std::size_t kChunkFloats = std::size_t{1} << 20;

/// A table, wherever its shards are kept.
struct Transfer {
  const Group& group;
  const Plan& plan;
  std::size_t table = 0;
  /// Rounded up to whole rows. Positive, and the same on all ranks.
  std::size_t chunk_floats = kChunkFloats;
};

/// Shows `consume` what the owners' `load` fills in.
void gather_table(const Transfer& transfer, const ShardVisitor& load, const RowVisitor& consume);

/// Shows each owner's `store` its part of what `produce` fills in.
void scatter_table(const Transfer& transfer, const RowVisitor& produce, const ShardVisitor& store);

/// Shows one plane of a table to `consume`.
void gather_table(const ShardedEmbedding& embedding, std::size_t table, std::size_t plane,
                  const RowVisitor& consume);

/// Overwrites one plane of a table with what `produce` fills in.
void scatter_table(const ShardedEmbedding& embedding, std::size_t table, std::size_t plane,
                   const RowVisitor& produce);

}  // namespace roundel::embedding

#pragma once

// Moves whole tables between their shards and rank 0, a few megabytes at a time. No rank ever holds
// more than its own shards, and the ranks need share no file system. Both calls are collective.

#include <cstddef>
#include <functional>
#include <span>

#include "embedding/sharded_embedding.h"

namespace roundel::embedding {

/// Gets consecutive whole rows of a table, in order, on rank 0 alone.
using RowVisitor = std::function<void(std::span<float> rows)>;

/// Shows one plane of a table to `consume`.
void gather_table(const ShardedEmbedding& embedding, std::size_t table, std::size_t plane,
                  const RowVisitor& consume);

/// Overwrites one plane of a table with what `produce` fills in.
void scatter_table(const ShardedEmbedding& embedding, std::size_t table, std::size_t plane,
                   const RowVisitor& produce);

}  // namespace roundel::embedding

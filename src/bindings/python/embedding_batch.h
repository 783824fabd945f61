#pragma once

// One batch of a layer whose tables a framework holds and looks up.
//
//   route ─▶ the framework pools each table's bags ─▶ send_outputs
//            and differentiates that               ◀─ return_gradients
//
// Only the counts that `route` returns join the three, so a framework may run several batches
// forward before it runs any backward, or none. All three are collective.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "embedding/buffer.h"
#include "embedding/plan.h"
#include "roundel/group.h"

namespace roundel::python {

/// Bag i is `ids[offsets[i]]` up to `ids[offsets[i + 1]]`. Neither has been checked.
struct GivenBags {
  std::span<const std::int64_t> ids;
  std::span<const std::int64_t> offsets;
};

/// The bags of one table that this rank pools, as rows of its shard.
struct ShardBags {
  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> offsets{0};
  /// The number of ids in each, with those of other shards.
  std::vector<std::int64_t> sizes;
};

/// All that must be known of an input's bags to check them and to plan their exchange.
struct BagSummary {
  std::int64_t bags = 0;
  std::int64_t ids = 0;
  std::int64_t lowest_id = 0;
  std::int64_t highest_id = 0;
  bool offsets_are_valid = true;
};

struct BatchCounts {
  /// As [rank][input], the bags whose outputs that rank gets, and the ids that it was given.
  std::vector<std::int64_t> bags;
  std::vector<std::int64_t> ids;
};

struct Routed {
  /// As [rank][input], the bags whose outputs that rank gets.
  std::vector<std::int64_t> counts;
  std::vector<ShardBags> tables;
};

/// Takes bags by input. With `data_parallel` all hold this rank's samples. Without it, those of its
/// lookups hold the samples of all ranks, and the rest are absent. If the ranks'
/// `fingerprint` differs, nothing is routed and all get no counts. The peers of a rank that gets a
/// UsageError for its ids get a MismatchError.
Routed route(const Group& group, const embedding::Plan& plan,
             std::span<const std::optional<GivenBags>> inputs, bool data_parallel,
             std::int64_t fingerprint);

/// The part of `route` that checks the inputs and tells the ranks of each other's. It is for a
/// framework that moves the ids itself, as on a GPU.
BatchCounts count_batch(const Group& group, const embedding::Plan& plan,
                        std::span<const std::optional<BagSummary>> inputs, bool data_parallel,
                        std::int64_t fingerprint);

/// Stands in for `route` on a rank that cannot call it.
void decline_route(const Group& group, std::string_view reason);

/// From [table][bag][column] on the owners to [input][bag][column] on the consumers.
embedding::Buffer send_outputs(const Group& group, const embedding::Plan& plan,
                               std::span<const std::int64_t> counts, std::span<const float> pooled);

/// The reverse. The gradients of all but replicas are multiplied by `scale`.
embedding::Buffer return_gradients(const Group& group, const embedding::Plan& plan,
                                   std::span<const std::int64_t> counts,
                                   std::span<const float> gradients, float scale);

}  // namespace roundel::python

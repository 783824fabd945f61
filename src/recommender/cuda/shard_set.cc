#include "recommender/cuda/shard_set.h"

#include <algorithm>
#include <bit>
#include <limits>

#include <fmt/core.h>

#include "core/arithmetic.h"
#include "recommender/cuda/batches.h"

namespace roundel::recommender::gpu {
namespace {

constexpr std::size_t kMaxKeys = std::numeric_limits<std::uint32_t>::max();

/// For what the limits of a plan and of an architecture keep small.
constexpr std::uint32_t narrow(std::size_t value) { return static_cast<std::uint32_t>(value); }

}  // namespace

ShardSet::ShardSet(Memory& memory, std::span<const Member> members, const Options& options)
    : device_(memory.device()), scratch_(memory.sibling()) {
  std::size_t keys = 0;
  std::size_t floats = 0;
  std::size_t widest = 0;
  std::vector<kernels::Strip> strips;
  for (const auto& [shard, place] : members) {
    for (std::size_t column = 0; column < shard.columns; column += options.lanes) {
      strips.push_back({.shard = narrow(shards_.size()), .column = narrow(column)});
    }
    const std::size_t size = shard.size() * options.planes;
    shards_.push_back(
        {.weights = shard.offloaded ? memory.pinned<float>(size).gpu : memory.array<float>(size),
         .first_sum = floats,
         .first_key = narrow(keys),
         .table = narrow(shard.table),
         .first_row = narrow(shard.first_row),
         .rows = narrow(shard.rows),
         .first_column = narrow(shard.first_column),
         .columns = narrow(shard.columns),
         .place = narrow(place),
         .is_frozen = false});
    keys += shard.rows;
    floats += shard.size();
    widest = std::max(widest, shard.columns);
  }
  if (keys > kMaxKeys) {
    throw UsageError(fmt::format(
        "a rank's tables have {} rows, and on a GPU may have {}; use more ranks, or --cpu", keys,
        kMaxKeys));
  }
  if (members.empty()) return;
  shards_on_gpu_ = memory.copy_of(shards_);
  set_ = {shards_on_gpu_, shards_.size(), options.planes, narrow(keys), widest, options.lanes};
  strips_ = memory.copy_of(strips);
  strip_count_ = strips.size();
  if (!options.trains) return;
  if (options.is_replicated) sums_ = {memory.array<float>(floats + keys), floats + keys};
  make_room(options.ids);
}

void ShardSet::make_room(std::size_t ids) {
  using kernels::kChunk;
  scratch_.clear();
  most_ids_ = ids;
  keys_ = scratch_.array<std::uint32_t>(ids);
  samples_ = scratch_.array<std::uint32_t>(ids);
  const std::size_t bytes = device_.sort_scratch_bytes(ids);
  sort_ = {.keys = keys_,
           .samples = samples_,
           .sorted_keys = scratch_.array<std::uint32_t>(ids),
           .sorted_samples = scratch_.array<std::uint32_t>(ids),
           .count = 0,
           .bits = static_cast<int>(std::bit_width(set_.keys)),
           .scratch = scratch_.array<std::byte>(bytes),
           .scratch_bytes = bytes};
  chunk_sums_ = scratch_.array<float>(divide_up(ids, kChunk) * set_.widest);
  block_sums_ = scratch_.array<float>(divide_up(ids, kChunk * kChunk) * set_.widest);
}

void ShardSet::freeze(std::size_t table) {
  const auto shard = std::ranges::find(shards_, table, &kernels::Shard::table);
  if (shard == shards_.end()) return;
  shard->is_frozen = true;
  scratch_.upload(shards(), shards_on_gpu_);
}

void ShardSet::pool(const kernels::Ids& ids, const Matrix& sums) const {
  if (!shards_.empty()) device_.launch(kernels::Pool{set_, ids, strips_, strip_count_, sums});
}

kernels::Runs ShardSet::find_runs(const kernels::Ids& ids, const Matrix& gradients) {
  if (ids.count > most_ids_) make_room(std::min(ids.count + ids.count / 4, kMaxIds));
  device_.launch(kernels::ListUses{set_, ids, keys_, samples_});
  sort_.count = ids.count;
  device_.launch(sort_);
  const kernels::Runs runs{sort_.sorted_keys, sort_.sorted_samples, ids.count,
                           gradients,         chunk_sums_,          block_sums_};
  device_.launch(kernels::SumChunks{set_, runs});
  return runs;
}

void ShardSet::update(const kernels::Ids& ids, const Matrix& gradients,
                      const embedding::Update& update) {
  if (ids.count == 0) return;
  device_.launch(kernels::UpdateRows{set_, find_runs(ids, gradients), first_use_, update});
}

void ShardSet::sum_gradients(const kernels::Ids& ids, const Matrix& gradients) {
  zero_on_gpu(device_.stream(), sums_.data(), sums_.size_bytes());
  if (ids.count == 0) return;
  device_.launch(kernels::SumReplicas{set_, find_runs(ids, gradients), sums_.data(), used_rows()});
}

void ShardSet::update_from_sums(const embedding::Update& update) const {
  if (sums_.empty()) return;
  device_.launch(kernels::UpdateReplicas{set_, sums_.data(), used_rows(), first_use_, update});
}

}  // namespace roundel::recommender::gpu

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "embedding/plan.h"
#include "recommender/cuda/memory.h"

namespace roundel::recommender::gpu {

/// Shards that are looked up for the same samples, in one launch, and updated in a few. Offloaded
/// ones lie in pinned host memory, where the same kernels reach them.
class ShardSet {
 public:
  struct Member {
    embedding::Shard shard;
    /// See `kernels::Shard::place`.
    std::size_t place = 0;
  };
  struct Options {
    std::size_t planes = 1;
    /// See `kernels::Shards::lanes`.
    std::size_t lanes = 1;
    bool trains = true;
    /// Every rank has these shards.
    bool is_replicated = false;
    /// What a batch is expected to have at most.
    std::size_t ids = 0;
  };

  /// `memory` must outlive this. Throws UsageError if the rows are too many to number.
  ShardSet(Memory& memory, std::span<const Member> members, const Options& options);

  [[nodiscard]] std::span<const kernels::Shard> shards() const { return shards_; }
  void freeze(std::size_t table);
  void randomize_on_first_update(const kernels::FirstUse& first_use) { first_use_ = first_use; }

  void pool(const kernels::Ids& ids, const Matrix& sums) const;
  /// Not for replicas. `gradients` is laid out as `sums` was.
  void update(const kernels::Ids& ids, const Matrix& gradients, const embedding::Update& update);

  // Replicas are updated in two parts, between which the ranks add up their `sums()`. Those are
  // dense, since the host could not learn how many rows were used without waiting for the GPU.
  void sum_gradients(const kernels::Ids& ids, const Matrix& gradients);
  [[nodiscard]] std::span<float> sums() const { return sums_; }
  void update_from_sums(const embedding::Update& update) const;

 private:
  void make_room(std::size_t ids);
  kernels::Runs find_runs(const kernels::Ids& ids, const Matrix& gradients);
  [[nodiscard]] float* used_rows() const { return sums_.last(set_.keys).data(); }

  Device& device_;
  std::vector<kernels::Shard> shards_;
  kernels::Shard* shards_on_gpu_ = nullptr;
  kernels::Shards set_{};
  const kernels::Strip* strips_ = nullptr;
  std::size_t strip_count_ = 0;
  kernels::FirstUse first_use_;
  std::span<float> sums_;

  /// Holds all that follows, and is made anew if a batch has more ids than any before.
  Memory scratch_;
  std::size_t most_ids_ = 0;
  std::uint32_t* keys_ = nullptr;
  std::uint32_t* samples_ = nullptr;
  kernels::Sort sort_{};
  float* chunk_sums_ = nullptr;
  float* block_sums_ = nullptr;
};

}  // namespace roundel::recommender::gpu

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "embedding/bags.h"
#include "embedding/plan.h"

namespace roundel::embedding {

/// Bags, and the gradient of each one's sum, as [samples, the shard's columns].
struct Contribution {
  Bags bags;
  const float* gradients = nullptr;
};

/// One of `count` disjoint sets of a shard's rows, so that threads can share a shard. `count` is a
/// power of two.
struct RowClass {
  std::uint32_t index = 0;
  std::uint32_t count = 1;
};

/// The ids of a batch, sorted by row, so that each row's gradient can be summed in registers and
/// applied once. A row's uses keep their order, which makes the sum reproducible.
class RowGroups {
 public:
  struct Use {
    /// Within the shard.
    std::uint32_t row;
    /// A position in `gradients()`.
    std::uint32_t bag;
  };

  /// What each id takes here.
  static constexpr std::size_t kBytesPerId = 2 * sizeof(Use) + sizeof(std::uint32_t);

  /// Leaves out the ids of other shards and classes. Allocates only to outgrow earlier batches.
  void build(std::span<const Contribution> contributions, const Shard& shard, RowClass wanted = {});

  /// The number of distinct rows.
  [[nodiscard]] std::size_t size() const { return size_; }
  /// Group g is `uses()[starts()[g]]` up to `uses()[starts()[g + 1]]`.
  [[nodiscard]] const std::uint32_t* starts() const { return starts_.data(); }
  [[nodiscard]] const Use* uses() const { return uses_.data(); }
  [[nodiscard]] const float* const* gradients() const { return gradients_.data(); }

 private:
  std::size_t collect(std::span<const Contribution> contributions, const Shard& shard,
                      RowClass wanted);
  void sort(std::size_t count, std::size_t rows);

  std::vector<Use> uses_;
  std::vector<Use> spare_;
  std::vector<std::uint32_t> starts_;
  std::vector<const float*> gradients_;
  std::size_t size_ = 0;
};

}  // namespace roundel::embedding

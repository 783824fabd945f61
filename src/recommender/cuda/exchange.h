#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "embedding/plan.h"
#include "recommender/cuda/batches.h"
#include "recommender/cuda/memory.h"

namespace roundel::recommender::gpu {

/// Moves pooled rows from the ranks that own their shards to those that have their samples, and the
/// gradients back, from GPU to GPU. The calls come in the order below, and all are collective. What
/// is queued within a pair of them overlaps the transfer.
class Exchange {
 public:
  struct Options {
    /// See `DenseLayers::starts`.
    std::span<const std::size_t> starts;
    Element element = Element::kFloat32;
    std::size_t lanes = 1;
    /// The largest global batch.
    std::size_t batch_size = 1;
  };

  /// `memory` must outlive this.
  Exchange(Memory& memory, Group group, const embedding::Plan& plan, const Options& options);

  /// A row for each sample of the global batch, with this rank's `lookups` side by side. Gradients
  /// overwrite what they belong to.
  [[nodiscard]] const Matrix& pooled() const { return pooled_; }

  void send_pooled(const Batch& batch);
  void receive_pooled(const Batch& batch, const Matrix& joined);
  void send_gradients(const Batch& batch, const Matrix& joined_gradient);
  void receive_gradients() { pending_.wait(); }

 private:
  void start(const char* name, const void* from, const Splits& splits, void* to,
             std::size_t expected);
  void route(const Batch& batch, const Matrix& joined, bool backward);

  Device& device_;
  Group group_;
  /// By rank, what it owns of each sample.
  std::vector<std::size_t> columns_;
  Matrix pooled_;
  kernels::Route route_{};
  /// In elements, by rank: its samples of `pooled_`, and what it owns of this rank's samples.
  Splits as_owner_;
  Splits as_consumer_;
  Pending pending_;
};

}  // namespace roundel::recommender::gpu

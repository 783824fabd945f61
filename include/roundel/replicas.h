#pragma once

// For framework adapters: the check that a process set's replicas stay alike as they train.
//
// A model's weights are cut into blocks, and each block is reduced to a *sketch*. Take the block as
// rows of kSketchColumns, padded with zeros, and add the rows up, each times its coefficient. The
// sketch is kSketchProjections weighted sums of that row, and then the block's norm. Being linear,
// two ranks' projections differ by about the norm of the difference between their blocks.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "roundel/cuda.h"
#include "roundel/export.h"
#include "roundel/tensor.h"

namespace roundel {

inline constexpr std::size_t kSketchColumns = 256;
inline constexpr std::size_t kSketchProjections = 4;
inline constexpr std::size_t kSketchValues = kSketchProjections + 1;

/// The elements in a block of a model that has `total` in all: a multiple of kSketchColumns.
ROUNDEL_API std::size_t sketch_block(std::size_t total);

/// For sketching on a device: the coefficients of each projection's columns, then of the rows.
ROUNDEL_API std::vector<float> sketch_coefficients(std::size_t block);

/// Appends the sketch of each block of a floating tensor in host memory.
ROUNDEL_API void append_sketches(const ConstTensorView& weights, std::size_t block,
                                 std::vector<float>& sketches);

/// Queues the same for tensors on a GPU, and negates the norms of those whose gradient, if there
/// are any, is all zeros. The function gives nothing until the GPU has got there. Neither waits for
/// it.
ROUNDEL_API std::function<std::optional<std::vector<float>>()> sketch_on_gpu(
    CudaStream stream, std::span<const ConstTensorView> weights,
    std::span<const ConstTensorView> gradients, std::size_t block);

/// What a rank reports travels with its next operation on the set, and nobody waits for it. Any
/// thread may call these.
class ReplicaCheck {
 public:
  /// In place of a ticket, for weights that training has finished with.
  static constexpr std::int64_t kLastTicket = -1;

  virtual ~ReplicaCheck() = default;

  /// Every member calls this once for each reduction of a model's gradients, each of which stands
  /// for `passes` backward passes. `model` is the same on all ranks; models may share it.
  /// Returns a ticket if the weights, as they are now, are to be reported.
  /// Throws MismatchError once the replicas are known to differ, at the same step on every member.
  virtual std::optional<std::int64_t> count_step(std::uint64_t model, int passes) = 0;

  /// May come any number of steps after its ticket. `manifest` has a line "dtype elements name" for
  /// each variable. A negative norm says that the block has no gradient: such a block is spared if
  /// it changes nevertheless, as batch-norm statistics do.
  virtual void report(std::uint64_t model, std::int64_t ticket, std::string_view manifest,
                      std::span<const float> sketches) = 0;

  /// Throws MismatchError if the replicas are known to differ. It needs an operation of all members
  /// between their reports with kLastTicket and this call.
  virtual void conclude() = 0;

  /// By model: those that this rank has counted since the set's last join.
  virtual std::map<std::uint64_t, std::int64_t> steps() = 0;
  /// All that the set has had. While it stays the same, nothing has made unequal weights equal.
  [[nodiscard]] virtual std::uint64_t broadcasts() const = 0;
};

}  // namespace roundel

#pragma once

#include <cstddef>
#include <string>

#include "cuda/gpu.h"
#include "recommender/cuda/blas.h"
#include "recommender/cuda/kernels/arguments.h"
#include "roundel/group.h"

namespace roundel::recommender::gpu {

/// The GPU that a rank computes on, for the thread that made this. Kernels, products and
/// collectives are queued in one stream.
class Device {
 public:
  /// Ranks take the host's GPUs in turn. Throws Error, with the reason why there is none to use.
  explicit Device(int local_rank);

  /// Such as "GPU 0 (NVIDIA H100)".
  [[nodiscard]] std::string name() const;
  /// The same in all processes that have this GPU.
  [[nodiscard]] std::string identity() const;
  [[nodiscard]] bool has_bfloat16() const;
  [[nodiscard]] static std::size_t free_bytes();
  /// What `kernels::Sort` needs.
  [[nodiscard]] std::size_t sort_scratch_bytes(std::size_t count) const;

  [[nodiscard]] CudaStream stream() const { return stream_.get(); }
  /// For batches, so that they arrive during the step before theirs.
  [[nodiscard]] CudaStream copy_stream() const { return copy_stream_.get(); }

  void launch(const kernels::Launch& launch) const;
  void multiply(const Product& product) { blas_.multiply(product); }
  /// Queues a collective beside the stream, after what that holds now. Waiting for the result makes
  /// the stream wait, and not the host.
  [[nodiscard]] Pending start(const Group& group, Request request) const;
  /// Waits for all that is queued.
  void wait() const;

 private:
  int number_;
  const kernels::Module& module_;
  cuda::OnGpu context_;
  cuda::Stream stream_;
  cuda::Stream copy_stream_;
  Blas blas_;
};

}  // namespace roundel::recommender::gpu

#pragma once

#include <memory>
#include <vector>

#include "cuda/gpu.h"
#include "roundel/roundel.h"
#include "support/job.h"
#include "support/reference.h"
#include "transport/device/double/controls.h"

namespace roundel::test {

/// A program that computes on one of the double's GPUs, on a stream that lags behind the host.
class GpuUser {
 public:
  explicit GpuUser(int device);

  [[nodiscard]] CudaStream stream() const { return stream_.get(); }
  /// The groups that NCCL has launched on this GPU since this was made.
  [[nodiscard]] int groups() const { return gpu_double_groups(stream().device) - earlier_groups_; }

  /// A tensor that holds poison now, and the values once the stream has caught up.
  TensorView produce(DType dtype, const Numbers& values, Shape shape = {});
  /// What the next kernel on the stream would read.
  [[nodiscard]] Bytes read(const void* data, std::size_t bytes) const;
  [[nodiscard]] Numbers consume(const ConstTensorView& tensor) const;
  [[nodiscard]] Numbers consume(const CudaTensor& tensor) const {
    return consume({tensor.data.get(), tensor.dtype, tensor.shape});
  }

 private:
  cuda::Stream stream_;
  int earlier_groups_;
  std::vector<std::shared_ptr<void>> memory_;
};

/// Runs a job in which each rank has the GPU of its number.
void run_gpu_job(int size, const std::function<void(Runtime&, int rank, GpuUser&)>& body);

/// The sum over a group of one number from each member's GPU.
Number sum_on_gpus(const Group& group, GpuUser& user, Number value);

}  // namespace roundel::test

#pragma once

// The way for what no Communicator can run: through host memory, and a Channel from there.

#include <cstddef>

#include "cuda/gpu.h"

namespace roundel::staged {

/// Copies between one GPU and the host, on a stream of its own. Both calls return when the copy has
/// been made, and throw Error.
class Copier {
 public:
  explicit Copier(int device) : stream_(device) {}

  [[nodiscard]] CudaStream stream() const { return stream_.get(); }
  void download(const void* source, void* host, std::size_t bytes) const {
    copy(cuda::api().cuMemcpyDtoHAsync_v2, source, host, bytes);
  }
  void upload(const void* host, void* destination, std::size_t bytes) const {
    copy(cuda::api().cuMemcpyHtoDAsync_v2, host, destination, bytes);
  }

 private:
  void copy(const auto& queue, const void* source, void* destination, std::size_t bytes) const {
    if (bytes == 0) return;
    const cuda::OnGpu scope(stream().device);
    queue(destination, source, bytes, cuda::handle_of(stream()));
    cuda::api().cuStreamSynchronize(cuda::handle_of(stream()));
  }

  cuda::Stream stream_;
};

}  // namespace roundel::staged

#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "support/job.h"
#include "support/reference.h"

namespace roundel::test {

/// Where a rank keeps its tensors. This one is host memory.
class TensorStore {
 public:
  virtual ~TensorStore() = default;

  [[nodiscard]] virtual std::optional<CudaStream> stream() const { return std::nullopt; }
  virtual void* put(DType dtype, const Numbers& values) {
    return buffers_.emplace_back(encode(dtype, values)).data();
  }
  [[nodiscard]] virtual Bytes get(const void* data, std::size_t bytes) const {
    return {static_cast<const std::byte*>(data), static_cast<const std::byte*>(data) + bytes};
  }

 private:
  std::list<Bytes> buffers_;
};
using MakeStore = std::function<std::unique_ptr<TensorStore>(int rank)>;

/// Holds random operations on random process sets to the reference. With an even seed, each rank
/// issues them in an order of its own.
void check_random_job(int size, unsigned seed, int case_count, std::int64_t most_rows,
                      const JobOptions& options, const MakeStore& make_store = {});

}  // namespace roundel::test

#include "embedding/alltoall.h"

#include <numeric>
#include <utility>

namespace roundel::embedding {

std::size_t total_of(const Splits& splits) {
  return static_cast<std::size_t>(std::reduce(splits.begin(), splits.end()));
}

void alltoall_flat(const Group& group, std::string name, const void* data, DType dtype,
                   const Splits& splits, const std::function<void*(std::size_t)>& allocate) {
  Request request{.collective = Collective::kAlltoall, .name = std::move(name)};
  request.operands.push_back({.input = data,
                              .dtype = dtype,
                              .shape = {static_cast<std::int64_t>(total_of(splits))},
                              .splits = splits});
  request.allocate = [&](std::size_t /*operand*/, const Shape& shape) {
    return allocate(element_count(shape));
  };
  group.run(std::move(request));
}

}  // namespace roundel::embedding

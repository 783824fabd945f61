#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "roundel/request.h"

namespace roundel {

/// A request on its way through the engine. Until `done`, only the driving thread may use the
/// fields that are not atomic; afterwards they belong to the caller.
struct Operation {
  Request request;
  Result result;
  std::exception_ptr error;
  /// What tells the other members of it; see announcement.h.
  std::string announcement;
  /// Stands in for a request that this rank could not make.
  bool declined = false;

  /// Its place in its process set's list of unfinished operations.
  std::size_t slot = 0;
  std::optional<std::chrono::steady_clock::time_point> waiting_since;
  bool stall_reported = false;

  std::atomic<bool> transferring = false;
  std::atomic<bool> slept_on = false;
  std::atomic<bool> done = false;

  /// A new buffer for an operand, from the request's allocator or else kept in the result.
  void* allocate(std::size_t operand, const Shape& shape) {
    if (request.allocate) return request.allocate(operand, shape);
    result.outputs.resize(request.operands.size());
    result.outputs[operand] = Tensor(request.operands[operand].dtype, shape);
    return result.outputs[operand].data();
  }
};

using Operations = std::vector<std::shared_ptr<Operation>>;

}  // namespace roundel

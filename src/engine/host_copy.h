#pragma once

#include <vector>

#include "engine/matcher.h"
#include "engine/membership.h"

namespace roundel {

/// An operation on a GPU's tensors, restated as one on copies of them in host memory.
class HostCopy {
 public:
  /// Downloads the inputs of `match.own`, which must be ready. `stream` is for copies alone.
  HostCopy(const Match& match, const Membership& membership, CudaStream stream);
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;
  ~HostCopy() = default;

  [[nodiscard]] const Match& match() const { return match_; }

  /// Uploads the outputs, once `match()` has run, and fills in the original's result.
  void deliver();

 private:
  [[nodiscard]] bool is_on_gpu(std::size_t operand) const;

  Operation& original_;
  CudaStream stream_;
  Operation copy_;
  Match match_;
  // By operand, and empty for one that is in host memory anyway.
  std::vector<Tensor> inputs_;
  /// Also empty where the input is overwritten.
  std::vector<Tensor> outputs_;
};

}  // namespace roundel

#pragma once

// One reduction as two: within each host, and then of the hosts' partial results.

#include <algorithm>
#include <bit>
#include <cmath>

#include "transport/cluster/host_map.h"
#include "transport/payload.h"

namespace roundel::cluster {

/// False for an average of integers, whose partial sums need a wider type than they travel in.
inline bool has_stages(const Piece& piece) {
  return piece.reduction.op != ReduceOp::kAverage || is_floating(piece.wire);
}

struct Stages {
  kernels::Reduction within_host;
  kernels::Reduction between_hosts;
};

inline Stages stages_of(const Piece& piece, const HostMap& host_map) {
  auto [op, prescale, postscale] = piece.reduction;
  if (op == ReduceOp::kAverage) {
    op = ReduceOp::kSum;
    postscale /= static_cast<double>(host_map.members());
  }
  // A host's sum may overflow float16 where the result does not, so as much of the postscale as
  // prevents that is applied early. As a power of two it rounds nothing.
  double early = 1.0;
  if (op == ReduceOp::kSum && piece.wire == DType::kFloat16 && std::isnormal(postscale)) {
    early = std::clamp(std::ldexp(1.0, std::ilogb(postscale)),
                       1.0 / static_cast<double>(std::bit_ceil(host_map.most_residents())), 1.0);
  }
  return {{op, prescale, early}, {op, 1.0, postscale / early}};
}

}  // namespace roundel::cluster

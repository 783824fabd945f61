#include "engine/adasum.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "core/arithmetic.h"
#include "engine/operands.h"
#include "kernels/float_mode.h"

namespace roundel {
namespace {

/// The members under one node of the tree.
struct Node {
  std::size_t begin;
  std::size_t end;
};

/// `gram` holds the lower triangle of the members' dot products.
std::vector<double> tree_weights(std::span<const double> gram, std::size_t members, double scale) {
  const kernels::FloatMode mode;
  std::vector<double> weights(members, scale);
  const auto sum_terms = [&](Node a, Node b, auto transform) {
    double sum = 0;
    for (std::size_t i = a.begin; i < a.end; ++i) {
      for (std::size_t j = b.begin; j < b.end; ++j) {
        sum += transform(weights[i] * weights[j] * gram[std::max(i, j) * members + std::min(i, j)]);
      }
    }
    return sum;
  };
  const auto coefficient = [&](Node node, double cross) {
    const double square = sum_terms(node, node, std::identity());
    // Where a node's inputs cancel, what is left of its square is rounding error: it counts as
    // zero.
    const double noise = 1e-14 * sum_terms(node, node, [](double term) { return std::abs(term); });
    const double least = std::max(noise, std::sqrt(std::numeric_limits<double>::min()));
    return square < least ? 1.0 : 1.0 - cross / (2 * square);
  };

  for (std::size_t width = 1; width < members; width *= 2) {
    for (std::size_t begin = 0; begin + width < members; begin += 2 * width) {
      const Node left{begin, begin + width};
      const Node right{left.end, std::min(members, left.end + width)};
      const double cross = sum_terms(left, right, std::identity());
      const double of_left = coefficient(left, cross);
      const double of_right = coefficient(right, cross);
      for (std::size_t i = begin; i < right.end; ++i)
        weights[i] *= i < left.end ? of_left : of_right;
    }
  }
  return weights;
}

Piece raw(std::byte* data, std::size_t count, DType dtype) {
  return {.input = data, .output = data, .count = count, .dtype = dtype, .wire = dtype};
}

void assign(Payload& payload, const Piece& piece) {
  payload.clear();
  payload.append(piece);
}

}  // namespace

Adasum::Adasum(Channel& channel, std::size_t members, std::size_t self, std::size_t window_bytes)
    : channel_(channel),
      members_(members),
      self_(self),
      share_bytes_(round_up(divide_up(window_bytes, members), kCacheLine)),
      scratch_(members * share_bytes_),
      outgoing_(members),
      incoming_(members) {
  for (std::size_t member = 0; member < members; ++member) {
    shares_.push_back(&scratch_[member * share_bytes_]);
  }
}

Piece Adasum::share_of(const Piece& window, std::size_t member) const {
  const std::size_t first = share_begin(window.count, members_, member);
  return slice(window, first, share_begin(window.count, members_, member + 1) - first);
}

Task Adasum::collect_shares(Piece window) {
  const std::size_t own_count = share_of(window, self_).count;
  for (std::size_t member = 0; member < members_; ++member) {
    assign(outgoing_[member], share_of(window, member));
    assign(incoming_[member], raw(&scratch_[member * share_bytes_], own_count, window.wire));
  }
  outgoing_[self_].pack({0, share_bytes_}, &scratch_[self_ * share_bytes_]);
  const Traffic traffic{.longest = outgoing_[0].bytes()};
  co_await channel_.alltoall(outgoing_, incoming_, traffic);
}

Task Adasum::spread_results(Piece window, std::span<const double> weights) {
  std::byte* const result = scratch_.data();
  const std::size_t own_count = share_of(window, self_).count;
  kernels::weighted_sum(window.wire, shares_, weights, result, own_count);
  for (std::size_t member = 0; member < members_; ++member) {
    assign(incoming_[member], share_of(window, member));
  }
  incoming_[self_].unpack({0, share_bytes_}, result);
  assign(incoming_[self_], raw(result, own_count, window.wire));
  const Traffic traffic{.longest = incoming_[0].bytes()};
  co_await channel_.allgather(incoming_, traffic);
}

Task Adasum::reduce(Piece tensor) {
  if (tensor.count == 0) co_return;
  const std::size_t stride = scratch_.size() / size_of(tensor.wire);
  const auto window_at = [&](std::size_t first) {
    return slice(tensor, first, std::min(stride, tensor.count - first));
  };

  std::vector<double> gram(members_ * members_);
  for (std::size_t first = 0; first < tensor.count; first += stride) {
    co_await collect_shares(window_at(first));
    kernels::accumulate_gram(tensor.wire, shares_, share_of(window_at(first), self_).count, gram);
  }
  Payload products;
  products.append(raw(reinterpret_cast<std::byte*>(gram.data()), gram.size(), DType::kFloat64));
  co_await channel_.allreduce(products);

  const bool prescaled = tensor.wire != tensor.dtype;
  std::vector<double> weights =
      tree_weights(gram, members_, prescaled ? 1.0 : tensor.reduction.prescale);
  for (double& weight : weights) weight *= tensor.reduction.postscale;

  for (std::size_t first = 0; first < tensor.count; first += stride) {
    // A tensor of one window is still in the scratch space from the first pass.
    if (tensor.count > stride) co_await collect_shares(window_at(first));
    co_await spread_results(window_at(first), weights);
  }
}

}  // namespace roundel

#include "engine/replicas/comparison.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/arithmetic.h"
#include "core/text.h"
#include "roundel/errors.h"
#include "roundel/replicas.h"

namespace roundel::replicas {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// How far a scale may lie above the norm. Another model of this layout may have diverged before.
constexpr float kMostShrinkage = 1e4F;

struct Tolerance {
  /// Of a gap from one comparison to the next, and of the gap itself, as shares of the scale.
  float growth;
  float limit;
  /// For each element: some processors flush what is smaller to zero.
  float floor;
};

// In float32, the growth allows for a last bit in every element at every step, all in one
// direction. 16-bit weights are updated in float32, where few such bits survive the rounding.
constexpr Tolerance tolerance_of(DType dtype) {
  if (dtype == DType::kFloat16) return {.growth = 0x1p-8F, .limit = 0x1p-5F, .floor = 0x1p-22F};
  if (dtype == DType::kBfloat16) return {.growth = 0x1p-5F, .limit = 0x1p-3F, .floor = 0x1p-50F};
  return {.growth = 0x1p-15F, .limit = 0x1p-9F, .floor = 0x1p-50F};
}

std::span<const float> sketch_of(const Replica& replica, std::size_t block) {
  return replica.sketches.subspan(block * kSketchValues, kSketchValues);
}

/// An estimate of the norm of the blocks' difference. Blocks that are not finite are all alike.
float gap_between(std::span<const float> a, std::span<const float> b) {
  if (!std::isfinite(a.back()) || !std::isfinite(b.back())) {
    return std::isfinite(a.back()) == std::isfinite(b.back()) ? 0 : kInfinity;
  }
  double squares = 0;
  for (std::size_t index = 0; index < kSketchProjections; ++index) {
    const double difference = double{a[index]} - b[index];
    squares += difference * difference;
  }
  return static_cast<float>(std::sqrt(squares / kSketchProjections));
}

float largest_finite_norm(std::span<const Replica> replicas, std::size_t block) {
  float largest = 0;
  for (const Replica& replica : replicas) {
    const float norm = std::abs(sketch_of(replica, block).back());
    if (std::isfinite(norm)) largest = std::max(largest, norm);
  }
  return largest;
}

/// Where one variable differs by more than rounding.
struct Difference {
  const Manifest::Variable* variable;
  std::set<int> ranks{};
  std::size_t begin = 0;
  std::size_t end = 0;
  /// The widest gap, as a share of its block's norm.
  float share = 0;

  void add(int rank, std::size_t first, std::size_t count, float gap_by_norm) {
    if (ranks.empty()) begin = first;
    ranks.insert(rank);
    end = first + count;
    share = std::max(share, gap_by_norm);
  }
};

std::string describe(std::span<const Difference> differences, int first_rank,
                     std::size_t variables) {
  const Difference& worst = *std::ranges::max_element(differences, {}, &Difference::share);
  std::string text = fmt::format("'{}' on rank{} {} ", worst.variable->name,
                                 worst.ranks.size() > 1 ? "s" : "", fmt::join(worst.ranks, ", "));
  if (std::isfinite(worst.share)) {
    text += fmt::format("is about {:.2g} % away from rank {}'s", std::min(100 * worst.share, 99.0F),
                        first_rank);
  } else {
    text += fmt::format("and on rank {} is finite on one side only", first_rank);
  }
  if (worst.end - worst.begin < worst.variable->elements) {
    text += fmt::format(", somewhere in elements {} to {}", worst.begin, worst.end - 1);
  }
  return text + fmt::format(" (variables that differ: {} of {})", differences.size(), variables);
}

std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

}  // namespace

Manifest::Manifest(std::string_view text) {
  std::size_t total = 0;
  while (!text.empty()) {
    std::string_view line = take_until(text, '\n');
    const std::optional<DType> dtype = parse_dtype(take_until(line, ' '));
    const std::int64_t elements = parse_integer(take_until(line, ' ')).value_or(-1);
    if (!dtype || elements < 0) {
      throw UsageError(fmt::format("line {} of a manifest is malformed", variables.size() + 1));
    }
    variables.push_back(
        {.dtype = *dtype, .elements = static_cast<std::size_t>(elements), .name = line});
    total += variables.back().elements;
  }
  block = sketch_block(total);
  for (const Variable& variable : variables) blocks += divide_up(variable.elements, block);
}

bool Comparison::Block::track_idleness(std::span<const Replica> replicas, std::size_t index) {
  const auto norm_on = [&](const Replica& replica) { return sketch_of(replica, index).back(); };
  const auto is_idle = [&](const Replica& replica) { return std::signbit(norm_on(replica)); };
  if (std::ranges::all_of(replicas, is_idle)) {
    is_statistic |= idle_norm && *idle_norm != norm_on(replicas.front());
    idle_norm = norm_on(replicas.front());
  } else {
    is_statistic = false;
    idle_norm.reset();
  }
  return is_statistic;
}

Comparison::Finding Comparison::compare(const Manifest& manifest, std::span<const Replica> replicas,
                                        bool rounds_differently) {
  if (blocks_.size() != manifest.blocks) {
    has_past_ &= blocks_.empty();
    blocks_.assign(manifest.blocks, {});
  }
  const bool starts_anywhere = rounds_differently && !has_past_;
  std::vector<float> gaps(blocks_.size());
  std::vector<Difference> differences;
  std::size_t index = 0;
  for (const Manifest::Variable& variable : manifest.variables) {
    const Tolerance tolerance = tolerance_of(variable.dtype);
    Difference difference{.variable = &variable};
    for (std::size_t first = 0; first < variable.elements; first += manifest.block, ++index) {
      Block& block = blocks_[index];
      if (block.track_idleness(replicas, index)) continue;
      const std::size_t count = std::min(manifest.block, variable.elements - first);
      const float norm = largest_finite_norm(replicas, index);
      block.scale = std::clamp(block.scale, norm, norm * kMostShrinkage);
      float allowed = tolerance.limit * block.scale;
      if (!starts_anywhere) allowed = std::min(allowed, block.gap + tolerance.growth * block.scale);
      allowed += tolerance.floor * std::sqrt(static_cast<float>(count));
      for (const Replica& other : replicas.subspan(1)) {
        const float gap = gap_between(sketch_of(replicas.front(), index), sketch_of(other, index));
        gaps[index] = std::max(gaps[index], gap);
        if (gap > allowed) difference.add(other.rank, first, count, gap / norm);
      }
    }
    if (!difference.ranks.empty()) differences.push_back(std::move(difference));
  }
  if (!differences.empty()) {
    return {.drift = describe(differences, replicas.front().rank, manifest.variables.size())};
  }

  has_past_ = true;
  for (index = 0; index < gaps.size(); ++index) {
    blocks_[index].gap = std::max(blocks_[index].gap, gaps[index]);
  }
  return {.drift = std::nullopt,
          .rounding = std::ranges::any_of(gaps, [](float gap) { return gap > 0; })};
}

}  // namespace roundel::replicas

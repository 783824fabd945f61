#include "embedding/row_groups.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numeric>

#include <fmt/core.h>

#include "core/arithmetic.h"
#include "roundel/errors.h"

namespace roundel::embedding {
namespace {

/// The counters of one pass stay in the first-level cache.
constexpr std::size_t kMaxDigitBits = 11;

template <typename T>
void grow(std::vector<T>& values, std::size_t size) {
  if (values.size() < size) values.resize(size);
}

}  // namespace

void RowGroups::build(std::span<const Contribution> contributions, const Shard& shard,
                      RowClass wanted) {
  std::size_t ids = 0;
  std::size_t bags = 0;
  for (const Contribution& contribution : contributions) {
    ids += contribution.bags.id_count();
    bags += contribution.bags.samples;
  }
  if (std::max(ids, bags) > std::numeric_limits<std::uint32_t>::max()) {
    throw UsageError(fmt::format("a batch has {} ids of table {}, and the limit is {}", ids,
                                 shard.table, std::numeric_limits<std::uint32_t>::max()));
  }
  grow(uses_, ids);
  grow(spare_, ids);
  grow(starts_, ids + 1);
  grow(gradients_, bags);

  const std::size_t count = collect(contributions, shard, wanted);
  sort(count, shard.rows);

  std::size_t groups = 0;
  std::uint32_t previous = std::numeric_limits<std::uint32_t>::max();
  for (std::size_t i = 0; i < count; ++i) {
    starts_[groups] = static_cast<std::uint32_t>(i);
    groups += static_cast<std::size_t>(uses_[i].row != previous);
    previous = uses_[i].row;
  }
  starts_[groups] = static_cast<std::uint32_t>(count);
  size_ = groups;
}

std::size_t RowGroups::collect(std::span<const Contribution> contributions, const Shard& shard,
                               RowClass wanted) {
  const auto first_row = static_cast<std::uint32_t>(shard.first_row);
  const auto rows = static_cast<std::uint32_t>(shard.rows);
  std::size_t count = 0;
  std::uint32_t bag = 0;
  for (const auto& [bags, gradients] : contributions) {
    for (std::size_t sample = 0; sample < bags.samples; ++sample, ++bag) {
      gradients_[bag] = gradients + sample * shard.columns;
      const std::int32_t end = bags.offsets[sample + 1];
      for (std::int32_t i = bags.offsets[sample]; i < end; ++i) {
        const std::uint32_t row = static_cast<std::uint32_t>(bags.ids[i]) - first_row;
        uses_[count] = {.row = row, .bag = bag};
        count += static_cast<std::size_t>(row < rows) &
                 static_cast<std::size_t>((row & (wanted.count - 1)) == wanted.index);
      }
    }
  }
  return count;
}

// A radix sort, from the least significant digit. Each pass counts the digits of the next.
void RowGroups::sort(std::size_t count, std::size_t rows) {
  const std::size_t bits = std::bit_width(rows - 1);
  if (bits == 0) return;
  const std::size_t digit_bits = divide_up(bits, divide_up(bits, kMaxDigitBits));
  const std::uint32_t mask = (1U << digit_bits) - 1;
  std::array<std::array<std::uint32_t, std::size_t{1} << kMaxDigitBits>, 2> storage;
  std::span<std::uint32_t> next(storage[0].data(), mask + 1);
  std::span<std::uint32_t> following(storage[1].data(), mask + 1);
  std::ranges::fill(next, 0);
  for (const Use use : std::span(uses_.data(), count)) ++next[use.row & mask];
  for (std::size_t shift = 0; shift < bits; shift += digit_bits) {
    const std::span<const Use> uses(uses_.data(), count);
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
    Use* const sorted = spare_.data();
    if (shift + digit_bits < bits) {
      std::ranges::fill(following, 0);
      for (const Use use : uses) {
        sorted[next[(use.row >> shift) & mask]++] = use;
        ++following[(use.row >> (shift + digit_bits)) & mask];
      }
    } else {
      for (const Use use : uses) sorted[next[(use.row >> shift) & mask]++] = use;
    }
    std::swap(next, following);
    uses_.swap(spare_);
  }
}

}  // namespace roundel::embedding

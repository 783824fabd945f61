#include "embedding/row_kernels.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "embedding/random.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "embedding/row_kernels.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle): how Highway dispatches.
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace roundel::embedding::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kFloatsPerLine = kCacheLine / sizeof(float);
/// How far ahead rows are requested. A core has room for a few dozen misses at once.
constexpr std::size_t kLinesAhead = 64;

/// A run of columns that fits in registers.
template <typename D, std::size_t kVectors>
struct Strip {
  static constexpr std::size_t kLanes = hn::MaxLanes(D());
  static constexpr std::size_t kWidth = kLanes * kVectors;

  HWY_INLINE void clear() {
    for (auto& sum : sums) sum = hn::Zero(D());
  }
  HWY_INLINE void add(const float* values) {
    for (std::size_t i = 0; i < kVectors; ++i) {
      sums[i] = hn::Add(sums[i], hn::LoadU(D(), values + i * kLanes));
    }
  }
  HWY_INLINE void store(float* values) const {
    for (std::size_t i = 0; i < kVectors; ++i) hn::StoreU(sums[i], D(), values + i * kLanes);
  }
  HWY_INLINE void descend(float* weights, std::size_t plane_stride, const Update& update) const {
    const D d;
    const auto rate = hn::Set(d, update.rate);
    for (std::size_t i = 0; i < kVectors; ++i) {
      float* weight = weights + i * kLanes;
      auto direction = sums[i];
      if (update.optimizer == Optimizer::kAdam) {
        const auto mean = hn::MulAdd(hn::Set(d, update.beta1), hn::LoadU(d, weight + plane_stride),
                                     hn::Mul(hn::Set(d, 1 - update.beta1), direction));
        const auto square =
            hn::MulAdd(hn::Set(d, update.beta2), hn::LoadU(d, weight + 2 * plane_stride),
                       hn::Mul(hn::Set(d, 1 - update.beta2), hn::Mul(direction, direction)));
        hn::StoreU(mean, d, weight + plane_stride);
        hn::StoreU(square, d, weight + 2 * plane_stride);
        direction = hn::Div(mean, hn::Add(hn::Sqrt(square), hn::Set(d, update.epsilon)));
      }
      hn::StoreU(hn::NegMulAdd(rate, direction, hn::LoadU(d, weight)), d, weight);
    }
  }

  hn::Vec<D> sums[kVectors];  // NOLINT(modernize-avoid-c-arrays): GCC would spill a std::array.
};

template <typename S, typename Body>
HWY_INLINE std::size_t for_strips_of(std::size_t column, std::size_t columns, const Body& body) {
  for (; column + S::kWidth <= columns; column += S::kWidth) {
    S strip;
    strip.clear();
    body(strip, column);
  }
  return column;
}

/// Calls `body(strip, first column)` with cleared strips that cover the columns, widest first.
template <typename Body>
HWY_INLINE void for_each_strip(std::size_t columns, const Body& body) {
  using Full = hn::ScalableTag<float>;
  std::size_t column = for_strips_of<Strip<Full, 8>>(0, columns, body);
  column = for_strips_of<Strip<Full, 4>>(column, columns, body);
  column = for_strips_of<Strip<Full, 2>>(column, columns, body);
  column = for_strips_of<Strip<hn::CappedTag<float, 4>, 1>>(column, columns, body);
  for_strips_of<Strip<hn::CappedTag<float, 1>, 1>>(column, columns, body);
}

HWY_INLINE void prefetch(const float* values, std::size_t count) {
  for (std::size_t i = 0; i < count; i += kFloatsPerLine) __builtin_prefetch(values + i);
}

std::size_t rows_ahead(std::size_t floats) {
  return std::max<std::size_t>(2, kLinesAhead / divide_up(floats, kFloatsPerLine));
}

void randomize_rows(const Rows& rows, std::size_t first, std::size_t count, std::uint64_t key,
                    float bound) {
  const auto first_column = static_cast<std::uint32_t>(rows.shard.first_column);
  const auto columns = static_cast<std::uint32_t>(rows.shard.columns);
  for (std::size_t row = first; row < first + count; ++row) {
    const std::uint64_t row_key = random_bits(key, rows.shard.first_row + row);
    float* weights = rows.at(row);
    for (std::uint32_t column = 0; column < columns; ++column) {
      weights[column] = random_weight(row_key, first_column + column, bound);
    }
  }
}

void pool_bags(const Rows& given_rows, const Bags& given_bags, float* sums) {
  if (given_bags.samples == 0) return;
  // Copies, which the compiler knows that the stores do not change.
  const Rows rows = given_rows;
  const Bags bags = given_bags;
  const std::size_t columns = rows.shard.columns;
  const std::size_t ahead = rows_ahead(columns);
  const auto last = static_cast<std::size_t>(bags.offsets[bags.samples]);
  const auto row_of = [&](std::size_t i) {
    return static_cast<std::size_t>(bags.ids[i]) - rows.shard.first_row;
  };
  for (std::size_t sample = 0; sample < bags.samples; ++sample) {
    const auto begin = static_cast<std::size_t>(bags.offsets[sample]);
    const auto end = static_cast<std::size_t>(bags.offsets[sample + 1]);
    for_each_strip(columns, [&](auto& strip, std::size_t column) HWY_ATTR {
      for (std::size_t i = begin; i < end; ++i) {
        if (const std::size_t later = row_of(std::min(i + ahead, last - 1));
            later < rows.shard.rows) {
          prefetch(rows.at(later) + column, strip.kWidth);
        }
        if (const std::size_t row = row_of(i); row < rows.shard.rows) {
          strip.add(rows.at(row) + column);
        }
      }
      strip.store(sums + sample * columns + column);
    });
  }
}

template <typename S>
HWY_INLINE void add_group(S& strip, const RowGroups& groups, std::size_t group,
                          std::size_t column) {
  const std::uint32_t end = groups.starts()[group + 1];
  for (std::uint32_t i = groups.starts()[group]; i < end; ++i) {
    strip.add(groups.gradients()[groups.uses()[i].bag] + column);
  }
}

HWY_INLINE std::uint32_t row_of_group(const RowGroups& groups, std::size_t group) {
  return groups.uses()[groups.starts()[group]].row;
}

void update_groups(const Rows& given_rows, const RowGroups& groups, const Update& given_update) {
  const Rows rows = given_rows;
  const Update update = given_update;
  const std::size_t columns = rows.shard.columns;
  const std::size_t ahead = rows_ahead(columns * rows.planes);
  for (std::size_t group = 0; group < groups.size(); ++group) {
    if (group + ahead < groups.size()) {
      prefetch(rows.at(row_of_group(groups, group + ahead)), columns * rows.planes);
    }
    float* weights = rows.at(row_of_group(groups, group));
    for_each_strip(columns, [&](auto& strip, std::size_t column) HWY_ATTR {
      add_group(strip, groups, group, column);
      strip.descend(weights + column, columns, update);
    });
  }
}

void sum_groups(const RowGroups& groups, std::size_t columns, std::int32_t* rows, float* sums) {
  for (std::size_t group = 0; group < groups.size(); ++group) {
    rows[group] = static_cast<std::int32_t>(row_of_group(groups, group));
    for_each_strip(columns, [&](auto& strip, std::size_t column) HWY_ATTR {
      add_group(strip, groups, group, column);
      strip.store(sums + group * columns + column);
    });
  }
}

void update_run(float* weights, std::size_t plane_stride, const float* gradients, std::size_t count,
                const Update& given_update) {
  const Update update = given_update;
  for_each_strip(count, [&](auto& strip, std::size_t first) HWY_ATTR {
    strip.add(gradients + first);
    strip.descend(weights + first, plane_stride, update);
  });
}

}  // namespace
}  // namespace roundel::embedding::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::embedding {

HWY_EXPORT(randomize_rows);
HWY_EXPORT(pool_bags);
HWY_EXPORT(update_groups);
HWY_EXPORT(sum_groups);
HWY_EXPORT(update_run);

void randomize(const Rows& rows, std::size_t first, std::size_t count, std::uint64_t key,
               float bound) {
  HWY_DYNAMIC_DISPATCH(randomize_rows)(rows, first, count, key, bound);
}

void pool(const Rows& rows, const Bags& bags, float* sums) {
  HWY_DYNAMIC_DISPATCH(pool_bags)(rows, bags, sums);
}

void update_rows(const Rows& rows, const RowGroups& groups, const Update& update) {
  HWY_DYNAMIC_DISPATCH(update_groups)(rows, groups, update);
}

void sum_gradients(const RowGroups& groups, std::size_t columns, std::int32_t* rows, float* sums) {
  HWY_DYNAMIC_DISPATCH(sum_groups)(groups, columns, rows, sums);
}

void update_dense(float* weights, std::size_t plane_stride, const float* gradients,
                  std::size_t count, const Update& update) {
  HWY_DYNAMIC_DISPATCH(update_run)(weights, plane_stride, gradients, count, update);
}

}  // namespace roundel::embedding
#endif

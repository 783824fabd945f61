#pragma once

// Looking up, routing and updating the rows of tables.

#include "embedding/random.h"
#include "recommender/cuda/kernels/values.h"

namespace roundel::recommender::kernels {

ROUNDEL_KERNEL inline float* weights_of(const Shard& shard, std::size_t planes, std::size_t row) {
  return shard.weights + row * planes * shard.columns;
}

/// `key` is below `set.keys`.
ROUNDEL_KERNEL inline Shard shard_of(const Shards& set, std::uint32_t key) {
  std::size_t low = 0;
  for (std::size_t high = set.count; high - low > 1;) {
    const std::size_t middle = (low + high) / 2;
    (at(set.shards + middle).first_key <= key ? low : high) = middle;
  }
  return at(set.shards + low);
}

/// At least `shard.rows` for the id of another shard's row.
ROUNDEL_KERNEL inline std::uint32_t row_of(const Shard& shard, std::int32_t id) {
  return static_cast<std::uint32_t>(id) - shard.first_row;
}

struct DrawCell : DrawShard {
  ROUNDEL_KERNEL void operator()(std::size_t row, std::uint32_t column) const {
    at(weights_of(shard, planes, row) + column) = embedding::random_weight(
        embedding::random_bits(key, shard.first_row + row), shard.first_column + column, bound);
  }
};

template <typename Queue>
void run(const Queue& queue, const DrawShard& draw) {
  for_each_cell(queue, draw.shard.rows, draw.shard.columns, DrawCell{draw});
}

template <typename T, std::size_t N>
struct PoolStrip : Pool {
  ROUNDEL_KERNEL void operator()(std::size_t sample, std::size_t index) const {
    const Strip strip = at(strips + index);
    const Shard shard = at(set.shards + strip.shard);
    const std::int32_t* bag = ids.offsets + strip.shard * ids.samples + sample;
    Floats<N> sum{};
    for (std::int32_t use = at(bag), end = at(bag + 1); use < end; ++use) {
      const std::uint32_t row = row_of(shard, at(ids.ids + use));
      if (row < shard.rows) add(sum, load<N>(weights_of(shard, set.planes, row) + strip.column));
    }
    store(sum, cell<T>(sums, sample, shard.place + strip.column));
  }
};

template <typename Queue>
void run(const Queue& queue, const Pool& pool) {
  for_each_strip<PoolStrip>(pool.sums.element, pool.set.lanes, queue, pool.ids.samples,
                            pool.strip_count, pool);
}

struct ListBag : ListUses {
  ROUNDEL_KERNEL void operator()(std::size_t index, std::uint32_t sample) const {
    const Shard shard = at(set.shards + index);
    const std::int32_t* bag = ids.offsets + index * ids.samples + sample;
    for (std::int32_t use = at(bag), end = at(bag + 1); use < end; ++use) {
      const std::uint32_t row = row_of(shard, at(ids.ids + use));
      at(keys + use) = row < shard.rows && !shard.is_frozen ? shard.first_key + row : set.keys;
      at(samples + use) = sample;
    }
  }
};

template <typename Queue>
void run(const Queue& queue, const ListUses& list) {
  for_each_cell(queue, list.set.count, list.ids.samples, ListBag{list});
}

template <typename Queue>
void run(const Queue& queue, const Sort& sort) {
  queue.sort(sort);
}

/// A thread's columns of the run at some position, unless it has none there.
template <typename T, std::size_t N>
class RunStrip {
 public:
  ROUNDEL_KERNEL RunStrip(const Shards& set, const Runs& runs, std::size_t position,
                          std::size_t strip)
      : key(at(runs.keys + position)), column(strip * N), set_(set), runs_(runs), first_(position) {
    if (key < set.keys) shard = shard_of(set, key);
  }

  [[nodiscard]] ROUNDEL_KERNEL bool exists() const { return column < shard.columns; }
  [[nodiscard]] ROUNDEL_KERNEL std::size_t row() const { return key - shard.first_key; }

  /// Over at most `span` positions, using the sums of shorter spans.
  [[nodiscard]] ROUNDEL_KERNEL Floats<N> sum(std::size_t span = SIZE_MAX) const {
    constexpr std::size_t kBlock = kChunk * kChunk;
    Floats<N> total{};
    const std::size_t end = first_ + std::min(span, runs_.count - first_);
    for (std::size_t next = first_; next < end && at(runs_.keys + next) == key;) {
      if (span > kBlock && next % kBlock == 0) {
        add(total, load<N>(runs_.block_sums + next / kBlock * set_.widest + column));
        next += kBlock;
      } else if (span > kChunk && next % kChunk == 0) {
        add(total, load<N>(runs_.chunk_sums + next / kChunk * set_.widest + column));
        next += kChunk;
      } else {
        const std::size_t sample = at(runs_.samples + next++);
        add(total, load<N>(cell<T>(runs_.gradients, sample, shard.place + column)));
      }
    }
    return total;
  }

  std::uint32_t key;
  std::size_t column;
  Shard shard{};

 private:
  const Shards& set_;
  const Runs& runs_;
  std::size_t first_;
};

ROUNDEL_KERNEL inline bool starts_a_run(const Runs& runs, std::size_t position) {
  return position == 0 || at(runs.keys + position - 1) != at(runs.keys + position);
}

template <typename T, std::size_t N>
struct SumSpan : SumChunks {
  ROUNDEL_KERNEL void operator()(std::size_t index, std::size_t strip) const {
    const RunStrip<T, N> mine(set, runs, index * span, strip);
    if (mine.exists()) store(mine.sum(span), sums + index * set.widest + mine.column);
  }

  std::size_t span;
  float* sums;
};

template <typename Queue>
void run(const Queue& queue, const SumChunks& sum) {
  const auto sum_spans = [&](std::size_t span, float* sums) {
    for_each_strip<SumSpan>(sum.runs.gradients.element, sum.set.lanes, queue,
                            divide_up(sum.runs.count, span), sum.set.widest / sum.set.lanes, sum,
                            span, sums);
  };
  sum_spans(kChunk, sum.runs.chunk_sums);
  sum_spans(kChunk * kChunk, sum.runs.block_sums);
}

/// One thread takes the whole row, since all of it must be read before any is written.
ROUNDEL_KERNEL inline void draw_if_unused(const Shards& set, std::uint32_t key,
                                          const FirstUse& first_use) {
  using embedding::random_bits;
  const Shard shard = shard_of(set, key);
  const std::size_t row = key - shard.first_key;
  float* weights = weights_of(shard, set.planes, row);
  for (std::uint32_t column = 0; column < shard.columns; ++column) {
    if (at(weights + column) != 0) return;
  }
  const auto row_key = random_bits(random_bits(first_use.key, shard.table), shard.first_row + row);
  for (std::uint32_t column = 0; column < shard.columns; ++column) {
    at(weights + column) =
        embedding::random_weight(row_key, shard.first_column + column, first_use.bound);
  }
}

struct DrawRun : UpdateRows {
  ROUNDEL_KERNEL void operator()(std::size_t position, std::size_t /*column*/) const {
    const std::uint32_t key = at(runs.keys + position);
    if (key < set.keys && starts_a_run(runs, position)) draw_if_unused(set, key, first_use);
  }
};

template <typename T, std::size_t N>
struct UpdateRun : UpdateRows {
  ROUNDEL_KERNEL void operator()(std::size_t position, std::size_t strip) const {
    if (!starts_a_run(runs, position)) return;
    const RunStrip<T, N> mine(set, runs, position, strip);
    if (!mine.exists()) return;
    descend(weights_of(mine.shard, set.planes, mine.row()) + mine.column, mine.shard.columns,
            mine.sum(), update);
  }
};

template <typename Queue>
void run(const Queue& queue, const UpdateRows& update) {
  const Runs& runs = update.runs;
  if (update.first_use.bound > 0) for_each_cell(queue, runs.count, 1, DrawRun{update});
  for_each_strip<UpdateRun>(runs.gradients.element, update.set.lanes, queue, runs.count,
                            update.set.widest / update.set.lanes, update);
}

template <typename T, std::size_t N>
struct SumRun : SumReplicas {
  ROUNDEL_KERNEL void operator()(std::size_t position, std::size_t strip) const {
    if (!starts_a_run(runs, position)) return;
    const RunStrip<T, N> mine(set, runs, position, strip);
    if (!mine.exists()) return;
    store(mine.sum(), sums + mine.shard.first_sum + mine.row() * mine.shard.columns + mine.column);
    if (strip == 0) at(used + mine.key) = 1;
  }
};

template <typename Queue>
void run(const Queue& queue, const SumReplicas& sum) {
  for_each_strip<SumRun>(sum.runs.gradients.element, sum.set.lanes, queue, sum.runs.count,
                         sum.set.widest / sum.set.lanes, sum);
}

struct DrawReplica : UpdateReplicas {
  ROUNDEL_KERNEL void operator()(std::size_t key, std::size_t /*column*/) const {
    if (at(used + key) != 0) draw_if_unused(set, static_cast<std::uint32_t>(key), first_use);
  }
};

template <typename T, std::size_t N>
struct UpdateReplica : UpdateReplicas {
  ROUNDEL_KERNEL void operator()(std::size_t key, std::size_t strip) const {
    if (at(used + key) == 0) return;
    const Shard shard = shard_of(set, static_cast<std::uint32_t>(key));
    const std::size_t row = key - shard.first_key;
    const std::size_t column = strip * N;
    if (column >= shard.columns) return;
    descend(weights_of(shard, set.planes, row) + column, shard.columns,
            load<N>(sums + shard.first_sum + row * shard.columns + column), update);
  }
};

template <typename Queue>
void run(const Queue& queue, const UpdateReplicas& update) {
  const Shards& set = update.set;
  if (update.first_use.bound > 0) for_each_cell(queue, set.keys, 1, DrawReplica{update});
  for_each_strip<UpdateReplica>(Element::kFloat32, set.lanes, queue, set.keys,
                                set.widest / set.lanes, update);
}

template <typename T, std::size_t N>
struct RouteStrip : Route {
  ROUNDEL_KERNEL void operator()(std::size_t sample, std::size_t strip) const {
    const std::uint32_t first = at(starts + strip);
    const std::uint32_t end = at(starts + strip + 1);
    if (first == end) return;
    T* own = cell<T>(joined, sample, strip * N);
    Floats<N> values = backward ? load<N>(own) : Floats<N>{};
    for (std::uint32_t index = first; index < end; ++index) {
      const Source source = at(sources + index);
      T* theirs = static_cast<T*>(exchanged) + rows * source.columns_of_earlier_owners +
                  sample * source.columns_of_owner + source.column;
      backward ? store(values, theirs) : add(values, load<N>(theirs));
    }
    if (!backward) store(values, own);
  }
};

template <typename Queue>
void run(const Queue& queue, const Route& route) {
  for_each_strip<RouteStrip>(route.joined.element, route.lanes, queue, route.rows, route.strips,
                             route);
}

}  // namespace roundel::recommender::kernels

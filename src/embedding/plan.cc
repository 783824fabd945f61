#include "embedding/plan.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "core/arithmetic.h"
#include "roundel/errors.h"

namespace roundel::embedding {
namespace {

/// Column slices, whose first columns are not yet known.
using Slices = std::vector<Shard>;

void validate(const Plan& plan) {
  if (plan.ranks.empty()) throw UsageError("a plan needs at least one rank");
  for (std::size_t table = 0; table < plan.tables.size(); ++table) {
    const auto [rows, width] = plan.tables[table];
    if (rows == 0 || rows > kMaxRows || width == 0 || width > kMaxWidth) {
      throw UsageError(
          fmt::format("table {} has {} rows of width {}; rows must be 1 to {}, and widths 1 to {}",
                      table, rows, width, kMaxRows, kMaxWidth));
    }
  }
  for (std::size_t input = 0; input < plan.input_tables.size(); ++input) {
    if (plan.input_tables[input] >= plan.tables.size()) {
      throw UsageError(fmt::format("input_table_map[{}] is {}, but there are {} tables", input,
                                   plan.input_tables[input], plan.tables.size()));
    }
  }
}

Layout layout_of(TableShape table, std::size_t ranks, const PlanOptions& options) {
  if (ranks == 1) return Layout::kTableParallel;
  if (table.size() <= options.data_parallel_threshold) return Layout::kReplicated;
  if (options.row_slice_threshold > 0 && table.size() >= options.row_slice_threshold) {
    return Layout::kRowSliced;
  }
  return Layout::kTableParallel;
}

Slices cut_by_columns(const Plan& plan, std::size_t threshold) {
  Slices slices;
  for (std::size_t table = 0; table < plan.tables.size(); ++table) {
    if (plan.layouts[table] != Layout::kTableParallel) continue;
    const TableShape shape = plan.tables[table];
    std::size_t count = 1;
    while (threshold > 0 && divide_up(shape.size(), count) > threshold) count *= 2;
    count = std::min({count, plan.ranks.size(), shape.width});
    for (std::size_t i = 0; i < count; ++i) {
      slices.push_back(
          {.table = table,
           .rows = shape.rows,
           .columns = share_begin(shape.width, count, i + 1) - share_begin(shape.width, count, i)});
    }
  }
  return slices;
}

/// Halves the largest piece until there is one for each rank.
std::size_t threshold_that_fills_the_ranks(const Plan& plan) {
  std::priority_queue<std::size_t> pieces;
  for (const Shard& table : cut_by_columns(plan, 0)) pieces.push(table.size());
  std::size_t threshold = 0;
  while (!pieces.empty() && pieces.size() < plan.ranks.size()) {
    const std::size_t largest = pieces.top();
    threshold = std::max<std::size_t>(largest, 2) - 1;
    pieces.pop();
    pieces.push(largest / 2);
    pieces.push(largest / 2);
  }
  return threshold;
}

std::vector<Slices> deal_in_turn(const Slices& slices, std::size_t ranks) {
  std::vector<Slices> bins(ranks);
  for (std::size_t i = 0; i < slices.size(); ++i) bins[i % ranks].push_back(slices[i]);
  return bins;
}

std::vector<Slices> deal_there_and_back(const Slices& slices, std::size_t ranks) {
  std::vector<Slices> bins(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    for (const std::size_t first : {rank, 2 * ranks - 1 - rank}) {
      for (std::size_t i = first; i < slices.size(); i += 2 * ranks) {
        bins[rank].push_back(slices[i]);
      }
    }
  }
  return bins;
}

std::vector<Slices> deal_to_the_lightest(const Slices& slices, std::size_t ranks) {
  struct Bin {
    std::size_t size = 0;
    std::vector<std::size_t> tables;
    Slices slices;
  };
  std::vector<Bin> bins(ranks);
  for (const Shard& slice : slices) {
    bins.front().size += slice.size();
    bins.front().tables.push_back(slice.table);
    bins.front().slices.push_back(slice);
    std::ranges::sort(bins, {}, [](const Bin& bin) { return std::tie(bin.size, bin.tables); });
  }
  std::vector<Slices> dealt(ranks);
  std::ranges::transform(bins, dealt.begin(), &Bin::slices);
  return dealt;
}

std::vector<Slices> deal(Slices slices, std::size_t ranks, Strategy strategy) {
  if (ranks == 1 || strategy == Strategy::kBasic) return deal_in_turn(slices, ranks);
  std::ranges::sort(slices, std::greater(),
                    [](const Shard& slice) { return std::pair(slice.size(), slice.table); });
  return strategy == Strategy::kMemoryBalanced ? deal_there_and_back(slices, ranks)
                                               : deal_to_the_lightest(slices, ranks);
}

void place_table_parallel(Plan& plan, const PlanOptions& options) {
  Slices slices = cut_by_columns(plan, options.column_slice_threshold);
  if (slices.size() < plan.ranks.size()) {
    Slices finer = cut_by_columns(plan, threshold_that_fills_the_ranks(plan));
    if (finer.size() > slices.size()) slices = std::move(finer);
  }
  const std::vector<Slices> bins = deal(std::move(slices), plan.ranks.size(), options.strategy);
  std::vector<std::size_t> next_column(plan.tables.size());
  for (std::size_t rank = 0; rank < bins.size(); ++rank) {
    std::vector<Shard>& shards = plan.ranks[rank].shards;
    for (Shard slice : bins[rank]) {
      slice.first_column = next_column[slice.table];
      next_column[slice.table] += slice.columns;
      if (const auto same = std::ranges::find(shards, slice.table, &Shard::table);
          same != shards.end()) {
        same->columns += slice.columns;
      } else {
        shards.push_back(slice);
      }
    }
  }
}

/// Adds each rank's part of the tables that all ranks hold.
void place_everywhere(Plan& plan, Layout layout) {
  const std::size_t ranks = plan.ranks.size();
  for (std::size_t table = 0; table < plan.tables.size(); ++table) {
    if (plan.layouts[table] != layout) continue;
    const TableShape shape = plan.tables[table];
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      Shard shard{.table = table, .rows = shape.rows, .columns = shape.width};
      if (layout == Layout::kRowSliced) {
        shard.first_row = share_begin(shape.rows, ranks, rank);
        shard.rows = share_begin(shape.rows, ranks, rank + 1) - shard.first_row;
      }
      if (shard.rows > 0) plan.ranks[rank].shards.push_back(shard);
    }
  }
}

void list_lookups(const Plan& plan, RankPlan& rank) {
  for (std::size_t shard = 0; shard < rank.shards.size(); ++shard) {
    const std::size_t table = rank.shards[shard].table;
    auto& list = plan.layouts[table] == Layout::kReplicated ? rank.replica_lookups : rank.lookups;
    for (std::size_t input = 0; input < plan.input_tables.size(); ++input) {
      if (plan.input_tables[input] == table) list.push_back({.input = input, .shard = shard});
    }
  }
}

}  // namespace

Strategy parse_strategy(std::string_view name) {
  if (name == "basic") return Strategy::kBasic;
  if (name == "memory_balanced") return Strategy::kMemoryBalanced;
  if (name == "memory_optimized") return Strategy::kMemoryOptimized;
  throw UsageError(fmt::format(
      "the strategy must be basic, memory_balanced or memory_optimized, not '{}'", name));
}

// Row slices come last, so that they do not change which table-parallel shards are resident.
void offload_beyond(Plan& plan, std::size_t rank, std::size_t budget) {
  std::vector<Shard>& shards = plan.ranks[rank].shards;
  std::vector<std::size_t> order(shards.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) {
    return std::tuple(plan.layouts[shards[i].table], shards[i].size(), i);
  });
  std::size_t total = 0;
  for (const std::size_t i : order) {
    if (plan.layouts[shards[i].table] == Layout::kReplicated) continue;
    shards[i].offloaded = total + shards[i].size() > budget;
    if (!shards[i].offloaded) total += shards[i].size();
  }
}

Plan make_plan(std::vector<TableShape> tables, std::size_t ranks, const PlanOptions& options) {
  Plan plan{.tables = std::move(tables),
            .layouts = {},
            .input_tables = options.input_table_map,
            .ranks = std::vector<RankPlan>(ranks)};
  if (plan.input_tables.empty()) {
    plan.input_tables.resize(plan.tables.size());
    std::iota(plan.input_tables.begin(), plan.input_tables.end(), 0);
  }
  validate(plan);
  for (const TableShape table : plan.tables) {
    plan.layouts.push_back(layout_of(table, ranks, options));
  }
  place_table_parallel(plan, options);
  place_everywhere(plan, Layout::kRowSliced);
  place_everywhere(plan, Layout::kReplicated);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    if (options.resident_budget) offload_beyond(plan, rank, *options.resident_budget);
    list_lookups(plan, plan.ranks[rank]);
  }
  return plan;
}

}  // namespace roundel::embedding

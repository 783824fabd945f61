#pragma once

// Decides which rank holds which part of which embedding table. Sizes count elements.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace roundel::embedding {

/// Ids are 32-bit.
inline constexpr std::size_t kMaxRows = (std::size_t{1} << 31) - 1;
inline constexpr std::size_t kMaxWidth = std::size_t{1} << 16;

struct TableShape {
  std::size_t rows = 0;
  std::size_t width = 0;

  [[nodiscard]] std::size_t size() const { return rows * width; }
  bool operator==(const TableShape&) const = default;
};

enum class Strategy : std::uint8_t { kBasic, kMemoryBalanced, kMemoryOptimized };

/// From "basic", "memory_balanced" or "memory_optimized". Throws UsageError.
Strategy parse_strategy(std::string_view name);

/// A threshold of 0 turns its rule off.
struct PlanOptions {
  Strategy strategy = Strategy::kBasic;
  /// Larger tables are cut by columns. So are smaller ones, while there are more ranks than slices.
  std::size_t column_slice_threshold = 0;
  /// Tables at least this large are cut by rows among all ranks.
  std::size_t row_slice_threshold = 0;
  /// Tables at most this large are replicated.
  std::size_t data_parallel_threshold = 0;
  /// What a rank keeps in its fast memory, from the smallest shard up. The rest is offloaded.
  std::optional<std::size_t> resident_budget{};
  /// Input i looks up table `input_table_map[i]`. Empty means one input for each table.
  std::vector<std::size_t> input_table_map{};
};

enum class Layout : std::uint8_t { kTableParallel, kRowSliced, kReplicated };

/// A rectangle of one table. A rank has at most one of each table.
struct Shard {
  std::size_t table = 0;
  std::size_t first_row = 0;
  std::size_t rows = 0;
  std::size_t first_column = 0;
  std::size_t columns = 0;
  bool offloaded = false;

  [[nodiscard]] std::size_t size() const { return rows * columns; }
};

struct Lookup {
  std::size_t input = 0;
  /// A position in the rank's `shards`.
  std::size_t shard = 0;
};

struct RankPlan {
  /// Table-parallel ones in the strategy's order, then row slices, then replicas. May be empty.
  std::vector<Shard> shards;
  /// What the rank looks up for the samples of every rank.
  std::vector<Lookup> lookups;
  /// What it looks up in replicas, for its own samples alone.
  std::vector<Lookup> replica_lookups;
};

struct Plan {
  std::vector<TableShape> tables;
  std::vector<Layout> layouts;
  /// The table of each input.
  std::vector<std::size_t> input_tables;
  std::vector<RankPlan> ranks;
};

/// One rank holds every table whole. Throws UsageError.
Plan make_plan(std::vector<TableShape> tables, std::size_t ranks, const PlanOptions& options);

/// Chooses a rank's offloaded shards anew, for another `PlanOptions::resident_budget`.
void offload_beyond(Plan& plan, std::size_t rank, std::size_t budget);

}  // namespace roundel::embedding

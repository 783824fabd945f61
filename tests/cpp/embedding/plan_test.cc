#include "embedding/plan.h"

#include <string>
#include <vector>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "roundel/errors.h"

namespace roundel::embedding {
namespace {

/// Ranks between bars. A shard is its table, then any rows as r0+3, columns as c0+3, and * if
/// mapped.
std::string sketch(const std::vector<TableShape>& tables, std::size_t ranks,
                   const PlanOptions& options) {
  std::string text;
  for (const RankPlan& rank : make_plan(tables, ranks, options).ranks) {
    for (const Shard& shard : rank.shards) {
      const TableShape whole = tables[shard.table];
      text += std::to_string(shard.table);
      if (shard.rows < whole.rows) text += fmt::format("r{}+{}", shard.first_row, shard.rows);
      if (shard.columns < whole.width) {
        text += fmt::format("c{}+{}", shard.first_column, shard.columns);
      }
      text += shard.offloaded ? "* " : " ";
    }
    text += "| ";
  }
  return text.substr(0, text.size() - 3);
}

TEST(Plan, StrategiesDealAsDistributedEmbeddingsDoes) {
  const std::vector<TableShape> tables{{10, 1}, {40, 1}, {20, 1}, {30, 1}, {50, 1}};
  EXPECT_EQ(sketch(tables, 2, {.strategy = Strategy::kBasic}), "0 2 4 | 1 3");
  EXPECT_EQ(sketch(tables, 2, {.strategy = Strategy::kMemoryBalanced}), "4 0 2 | 1 3");
  EXPECT_EQ(sketch(tables, 2, {.strategy = Strategy::kMemoryOptimized}), "4 2 | 1 3 0");
  EXPECT_EQ(sketch(tables, 1, {.strategy = Strategy::kMemoryOptimized}), "0 1 2 3 4");
}

TEST(Plan, CutsColumnsByPowersOfTwoUpToTheRanks) {
  const std::vector<TableShape> tables{{10, 7}, {1, 7}, {1, 7}};
  EXPECT_EQ(sketch(tables, 3, {.column_slice_threshold = 70}), "0 | 1 | 2");
  EXPECT_EQ(sketch(tables, 3, {.column_slice_threshold = 35}), "0c0+4 2 | 0c4+3 | 1");
  EXPECT_EQ(sketch(tables, 3, {.column_slice_threshold = 34}), "0c0+3 1 | 0c3+2 2 | 0c5+2");
}

TEST(Plan, SlicesThatMeetOnARankMerge) {
  EXPECT_EQ(sketch({{60, 1}, {10, 5}}, 2,
                   {.strategy = Strategy::kMemoryOptimized, .column_slice_threshold = 30}),
            "1 | 0");
}

TEST(Plan, HalvesTheLargestTablesUntilEachRankHasASlice) {
  EXPECT_EQ(sketch({{100, 8}, {10, 8}}, 3, {}), "0c0+4 | 0c4+4 | 1");
  EXPECT_EQ(sketch({{100, 8}}, 4, {.column_slice_threshold = 9999}),
            "0c0+2 | 0c2+2 | 0c4+2 | 0c6+2");
}

TEST(Plan, ReplicationComesBeforeRowSlicingAndBothIncludeTheirThreshold) {
  EXPECT_EQ(sketch({{7, 1}, {8, 1}}, 3, {.row_slice_threshold = 7, .data_parallel_threshold = 7}),
            "1r0+3 0 | 1r3+3 0 | 1r6+2 0");
  EXPECT_EQ(sketch({{8, 1}}, 2, {.row_slice_threshold = 8}), "0r0+4 | 0r4+4");
}

TEST(Plan, OffloadsFromTheTableThatExceedsTheBudget) {
  EXPECT_EQ(sketch({{30, 1}, {10, 1}, {40, 1}, {20, 1}}, 1, {.resident_budget = 30}), "0* 1 2* 3");
}

TEST(Plan, RefusesWhatIsNotATable) {
  EXPECT_THROW(make_plan({{0, 4}}, 1, {}), UsageError);
  EXPECT_THROW(make_plan({{kMaxRows + 1, 4}}, 1, {}), UsageError);
  EXPECT_THROW(make_plan({{4, 4}}, 1, {.input_table_map = {0, 1}}), UsageError);
}

}  // namespace
}  // namespace roundel::embedding

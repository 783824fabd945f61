// Values are small whole numbers, so every sum is exact in any order.

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include <gtest/gtest.h>

#include "embedding/sharded_embedding.h"
#include "embedding/transfer.h"
#include "support/job.h"

namespace roundel::embedding {
namespace {

/// A random plan and batch, the same on every rank, with the result of one step of SGD at rate 1.
struct Scenario {
  Scenario(unsigned seed, std::size_t ranks) : random(seed), samples(ranks) {
    for (std::size_t count = 1 + below(4); count > 0; --count) {
      const std::size_t rows = below(4) == 0 ? 2500 : 1 + below(9);
      tables.push_back({.rows = rows, .width = 1 + below(rows > 9 ? 3 : 90)});
      weights.push_back(numbers(tables.back().size()));
    }
    options = {.strategy = static_cast<Strategy>(below(3)),
               .column_slice_threshold = below(200),
               .row_slice_threshold = below(2) * below(400),
               .data_parallel_threshold = below(2) * below(200)};
    std::ranges::generate(samples, [&] { return below(6); });
    const std::size_t batch = std::reduce(samples.begin(), samples.end());
    for (std::size_t count = 1 + below(6); count > 0; --count) {
      const std::size_t table = options.input_table_map.emplace_back(below(tables.size()));
      starts.push_back(width);
      width += tables[table].width;
      ids.emplace_back();
      offsets.push_back({0});
      for (std::size_t sample = 0; sample < batch; ++sample) {
        for (std::size_t length = below(4); length > 0; --length) {
          ids.back().push_back(static_cast<std::int32_t>(below(tables[table].rows)));
        }
        offsets.back().push_back(static_cast<std::int32_t>(ids.back().size()));
      }
    }
    gradients = numbers(batch * width);
    outputs.resize(batch * width);
    updated = weights;
    for (std::size_t input = 0; input < ids.size(); ++input) {
      for (std::size_t sample = 0; sample < batch; ++sample) solve(input, sample);
    }
  }

  void solve(std::size_t input, std::size_t sample) {
    const std::size_t table = options.input_table_map[input];
    for (std::int32_t i = offsets[input][sample]; i < offsets[input][sample + 1]; ++i) {
      for (std::size_t column = 0; column < tables[table].width; ++column) {
        const std::size_t weight = ids[input][i] * tables[table].width + column;
        const std::size_t output = sample * width + starts[input] + column;
        outputs[output] += weights[table][weight];
        updated[table][weight] -= gradients[output];
      }
    }
  }

  std::size_t below(std::size_t limit) { return random() % limit; }
  std::vector<float> numbers(std::size_t count) {
    std::vector<float> values(count);
    std::ranges::generate(values, [&] { return static_cast<float>(below(19)) - 9; });
    return values;
  }

  std::mt19937 random;
  std::vector<std::size_t> samples, starts;
  std::vector<TableShape> tables;
  PlanOptions options;
  std::size_t width = 0;
  std::vector<std::vector<std::int32_t>> ids, offsets;
  std::vector<std::vector<float>> weights, updated;
  std::vector<float> gradients, outputs;
};

void take_step(ShardedEmbedding& embedding, const Scenario& scenario, bool data_parallel) {
  const int rank = embedding.group().rank();
  const std::vector<std::size_t>& samples = scenario.samples;
  const std::size_t first = std::reduce(samples.begin(), samples.begin() + rank);
  std::vector<Bags> inputs;
  for (std::size_t input = 0; input < scenario.ids.size(); ++input) {
    const Bags all{scenario.ids[input].data(), scenario.offsets[input].data(),
                   scenario.offsets[input].size() - 1};
    const Layout layout = embedding.plan().layouts[embedding.plan().input_tables[input]];
    const bool own = data_parallel || layout == Layout::kReplicated;
    inputs.push_back(own ? all.slice(first, samples[rank]) : all);
  }
  Router& router = embedding.router();
  router.begin(samples);
  data_parallel ? router.route_ids(inputs) : router.use_ids(inputs);
  embedding.look_up();
  router.send_outputs();
  for (std::size_t sample = 0; sample < samples[rank]; ++sample) {
    const std::size_t at = (first + sample) * scenario.width;
    std::vector<float> row(scenario.width, 1e9);
    router.read(sample, scenario.starts, row.data());
    EXPECT_TRUE(std::equal(row.begin(), row.end(), &scenario.outputs[at]));
    router.write(sample, scenario.starts, &scenario.gradients[at]);
  }
  router.return_gradients();
  embedding.update({.rate = 1});
}

void check(const Group& group, ThreadPool& pool, unsigned seed) {
  SCOPED_TRACE(seed);
  const Scenario scenario(seed, group.size());
  ShardedEmbedding embedding(group, make_plan(scenario.tables, group.size(), scenario.options),
                             {.planes = 1 + seed / 2 % 2 * 2}, pool);
  for (std::size_t table = 0; table < scenario.tables.size(); ++table) {
    scatter_table(embedding, table, 0, [&](std::span<float> rows) {
      std::ranges::copy(scenario.weights[table], rows.begin());
    });
  }
  take_step(embedding, scenario, seed % 2 == 0);
  for (std::size_t table = 0; table < scenario.tables.size(); ++table) {
    std::vector<float> whole;
    gather_table(embedding, table, 0,
                 [&](std::span<float> rows) { whole.assign(rows.begin(), rows.end()); });
    EXPECT_EQ(whole, group.rank() == 0 ? scenario.updated[table] : std::vector<float>());
  }
}

TEST(ShardedEmbedding, EqualsWholeTablesUnderRandomPlansWithSharedTablesAndRaggedBags) {
  for (const int ranks : {1, 2, 3, 4}) {
    test::run_job(ranks,
                  [&](Runtime& runtime, int rank) {
                    ThreadPool pool(rank == 0 ? 3 : 1);
                    for (unsigned seed = 0; seed < 24; ++seed) {
                      check(runtime.world(), pool, 100 * ranks + seed);
                    }
                  },
                  {.staging_bytes = 1 << 16});
  }
}

TEST(ThreadPool, RunsEachTaskOnceAndOutlivesAnError) {
  ThreadPool pool(3);
  for (std::size_t tasks = 0; tasks < 200; ++tasks) {
    std::vector<int> runs(tasks % 9);
    pool.run(runs.size(), [&](std::size_t task, std::size_t /*thread*/) { ++runs[task]; });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
  }
  std::atomic<int> ended = 0;
  const auto fail_once = [&](std::size_t task, std::size_t /*thread*/) {
    if (task == 2) throw std::runtime_error("task 2");
    ++ended;
  };
  EXPECT_THROW(pool.run(6, fail_once), std::runtime_error);
  pool.run(2, fail_once);
  EXPECT_EQ(ended, 7);
}

}  // namespace
}  // namespace roundel::embedding

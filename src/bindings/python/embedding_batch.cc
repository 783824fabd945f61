#include "bindings/python/embedding_batch.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "embedding/router.h"
#include "roundel/errors.h"

namespace roundel::python {
namespace {

using embedding::Bags;
using embedding::Buffer;
using embedding::Plan;
using embedding::Router;
using embedding::Shard;

// Layers share their names, and so pair in call order.
constexpr const char* kName = "roundel.embedding";
constexpr const char* kCountsName = "roundel.embedding.counts";
constexpr std::int64_t kAbsent = -1;

/// The routers of a batch. One serves inputs that have equally many bags on each rank, which is
/// normally all of them.
class Routers {
 public:
  Routers(const Group& group, const Plan& plan, std::span<const std::int64_t> counts)
      : plan_(plan), rank_(static_cast<std::size_t>(group.rank())) {
    const std::size_t inputs = plan.input_tables.size();
    if (counts.size() != plan.ranks.size() * inputs) throw UsageError("counts of another plan");
    for (std::size_t input = 0; input < inputs; ++input) {
      std::vector<std::size_t> bags(plan.ranks.size());
      for (std::size_t rank = 0; rank < bags.size(); ++rank) {
        bags[rank] = static_cast<std::size_t>(counts[rank * inputs + input]);
      }
      parts_[bags].inputs.push_back(input);
      starts_.push_back(output_floats_);
      output_floats_ += bags[rank_] * width_of(input);
    }
    for (auto& [bags, part] : parts_) begin(group, bags, part);
    std::ranges::sort(jobs_, {},
                      [](const Job& each) { return std::pair(each.shard->table, each.serial); });
  }

  struct Job {
    const Shard* shard = nullptr;
    const Router::Job* work = nullptr;
    std::size_t floats = 0;
    std::size_t serial = 0;
  };
  /// Ordered by table.
  [[nodiscard]] std::span<const Job> jobs() const { return jobs_; }
  [[nodiscard]] std::size_t pooled_floats() const { return pooled_floats_; }
  [[nodiscard]] std::size_t output_floats() const { return output_floats_; }

  template <typename Visit>
  void for_each(Visit visit) {
    for (auto& [bags, part] : parts_) visit(part.router.front());
  }

  /// `visit` gets a router, one of this rank's samples, and where its outputs start.
  template <typename Visit>
  void for_each_sample(Visit visit) const {
    std::vector<std::size_t> starts = starts_;
    for (const auto& [bags, part] : parts_) {
      for (std::size_t sample = 0; sample < bags[rank_]; ++sample) {
        visit(part.router.front(), sample, starts);
        for (const std::size_t input : part.inputs) starts[input] += width_of(input);
      }
    }
  }

 private:
  struct Part {
    std::vector<std::size_t> inputs;
    /// With the lookups of those inputs alone.
    Plan plan;
    /// One, which refers to `plan`.
    std::vector<Router> router;
  };

  [[nodiscard]] std::size_t width_of(std::size_t input) const {
    return plan_.tables[plan_.input_tables[input]].width;
  }

  void begin(const Group& group, std::span<const std::size_t> bags, Part& part) {
    const auto is_foreign = [&](const embedding::Lookup& lookup) {
      return !std::ranges::binary_search(part.inputs, lookup.input);
    };
    part.plan = plan_;
    for (embedding::RankPlan& rank : part.plan.ranks) {
      std::erase_if(rank.lookups, is_foreign);
      std::erase_if(rank.replica_lookups, is_foreign);
    }
    Router& router = part.router.emplace_back(group, part.plan, kName);
    router.begin(bags);
    const std::size_t for_all_ranks = part.plan.ranks[rank_].lookups.size() * bags.size();
    for (std::size_t i = 0; i < router.jobs().size(); ++i) {
      const Router::Job& work = router.jobs()[i];
      const Shard& shard = plan_.ranks[rank_].shards[work.shard];
      const std::size_t floats = bags[i < for_all_ranks ? i % bags.size() : rank_] * shard.columns;
      jobs_.push_back({.shard = &shard, .work = &work, .floats = floats, .serial = jobs_.size()});
      pooled_floats_ += floats;
    }
  }

  const Plan& plan_;
  std::size_t rank_;
  /// By the number of bags on each rank, so all ranks have them in one order.
  std::map<std::vector<std::size_t>, Part> parts_;
  std::vector<Job> jobs_;
  std::vector<std::size_t> starts_;
  std::size_t pooled_floats_ = 0;
  std::size_t output_floats_ = 0;
};

BagSummary summarize(const GivenBags& given) {
  const auto [ids, offsets] = given;
  BagSummary summary{.bags = std::ssize(offsets) - 1,
                     .ids = std::ssize(ids),
                     .offsets_are_valid = !offsets.empty() && offsets.front() == 0 &&
                                          offsets.back() == std::ssize(ids) &&
                                          std::ranges::is_sorted(offsets)};
  if (ids.empty()) return summary;
  const auto [lowest, highest] = std::ranges::minmax(ids);
  summary.lowest_id = lowest;
  summary.highest_id = highest;
  return summary;
}

void check(const BagSummary& given, std::size_t input, const Plan& plan) {
  constexpr std::int64_t kMaxIds = std::numeric_limits<std::int32_t>::max();
  if (given.ids > kMaxIds) {
    throw UsageError(
        fmt::format("input {} has {} ids; the limit is {}", input, given.ids, kMaxIds));
  }
  if (!given.offsets_are_valid) {
    throw UsageError(fmt::format(
        "the offsets of input {} must rise from 0, and stay within its {} ids", input, given.ids));
  }
  const std::size_t table = plan.input_tables[input];
  const std::size_t rows = plan.tables[table].rows;
  const std::int64_t id = given.lowest_id < 0 ? given.lowest_id : given.highest_id;
  if (given.ids > 0 && (id < 0 || std::cmp_greater_equal(id, rows))) {
    throw UsageError(fmt::format("input {} has the id {}, but table {} has the rows 0 to {}", input,
                                 id, table, rows - 1));
  }
}

/// `own` has each input's bags, then their ids, then the fingerprint. Empty if those differ.
BatchCounts gather_counts(const Group& group, const std::vector<std::int64_t>& own) {
  std::vector<std::int64_t> all(own.size() * static_cast<std::size_t>(group.size()));
  Request request{.collective = Collective::kAllgather, .name = kCountsName};
  request.operands.push_back(
      {.input = own.data(), .dtype = DType::kInt64, .shape = {1, std::ssize(own)}});
  request.allocate = [&](std::size_t /*operand*/, const Shape& /*shape*/) { return all.data(); };
  group.run(std::move(request));

  BatchCounts counts;
  for (std::size_t first = 0; first < all.size(); first += own.size()) {
    const std::span theirs = std::span(all).subspan(first, own.size());
    if (theirs.back() != own.back()) return {};
    const auto middle = theirs.begin() + std::ssize(own) / 2;
    counts.bags.insert(counts.bags.end(), theirs.begin(), middle);
    counts.ids.insert(counts.ids.end(), middle, theirs.end() - 1);
  }
  return counts;
}

/// Turns the sizes of the global batch, as the owners have them, into each rank's share.
void share_evenly(std::vector<std::int64_t>& counts, std::int64_t ranks) {
  const std::int64_t batch = std::ranges::max(counts);
  for (const std::int64_t count : counts) {
    if (count != kAbsent && count != batch) {
      throw MismatchError(
          fmt::format("with dp_input=False every input holds the whole batch, but one has {} "
                      "samples and another {}",
                      batch, count));
    }
  }
  if (batch < 0 || batch % ranks != 0) {
    throw UsageError(fmt::format(
        "with dp_input=False the batch must be a multiple of the {} ranks, but it has {} samples",
        ranks, batch));
  }
  std::ranges::fill(counts, batch / ranks);
}

void append(const Bags& bags, const Shard& shard, ShardBags& list) {
  for (std::size_t bag = 0; bag < bags.samples; ++bag) {
    for (std::int32_t i = bags.offsets[bag]; i < bags.offsets[bag + 1]; ++i) {
      const std::size_t row = static_cast<std::size_t>(bags.ids[i]) - shard.first_row;
      if (row < shard.rows) list.rows.push_back(static_cast<std::int64_t>(row));
    }
    list.offsets.push_back(std::ssize(list.rows));
    list.sizes.push_back(bags.offsets[bag + 1] - bags.offsets[bag]);
  }
}

void expect_floats(std::size_t given, std::size_t expected) {
  if (given == expected) return;
  throw UsageError(fmt::format("got {} values for a batch that has {}", given, expected));
}

}  // namespace

void decline_route(const Group& group, std::string_view reason) {
  group.decline(Collective::kAllgather, kCountsName, reason);
}

BatchCounts count_batch(const Group& group, const Plan& plan,
                        std::span<const std::optional<BagSummary>> inputs, bool data_parallel,
                        std::int64_t fingerprint) {
  std::vector<std::int64_t> own(2 * inputs.size(), kAbsent);
  try {
    if (inputs.size() != plan.input_tables.size()) throw UsageError("inputs of another plan");
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      const std::optional<BagSummary>& given = inputs[input];
      if (!given) continue;
      check(*given, input, plan);
      own[input] = given->bags;
      own[inputs.size() + input] = given->ids;
    }
  } catch (const UsageError& error) {
    decline_route(group, error.what());
    throw;
  }
  own.push_back(fingerprint);
  BatchCounts counts = gather_counts(group, own);
  if (!data_parallel && !counts.bags.empty()) share_evenly(counts.bags, group.size());
  return counts;
}

Routed route(const Group& group, const Plan& plan, std::span<const std::optional<GivenBags>> inputs,
             bool data_parallel, std::int64_t fingerprint) {
  std::vector<std::optional<BagSummary>> summaries;
  for (const std::optional<GivenBags>& given : inputs) {
    summaries.push_back(given ? std::optional(summarize(*given)) : std::nullopt);
  }
  Routed routed{.counts = count_batch(group, plan, summaries, data_parallel, fingerprint).bags,
                .tables = std::vector<ShardBags>(plan.tables.size())};
  if (routed.counts.empty()) return routed;

  std::vector<std::vector<std::int32_t>> narrowed;
  const auto narrow = [&](std::span<const std::int64_t> values) {
    return narrowed.emplace_back(values.begin(), values.end()).data();
  };
  std::vector<Bags> bags(inputs.size());
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    const std::optional<GivenBags>& given = inputs[input];
    if (!given) continue;
    bags[input] = {.ids = narrow(given->ids),
                   .offsets = narrow(given->offsets),
                   .samples = given->offsets.size() - 1};
  }
  Routers routers(group, plan, routed.counts);
  routers.for_each(
      [&](Router& each) { data_parallel ? each.route_ids(bags) : each.use_ids(bags); });
  for (const Routers::Job& job : routers.jobs()) {
    append(job.work->bags, *job.shard, routed.tables[job.shard->table]);
  }
  return routed;
}

Buffer send_outputs(const Group& group, const Plan& plan, std::span<const std::int64_t> counts,
                    std::span<const float> pooled) {
  Routers routers(group, plan, counts);
  expect_floats(pooled.size(), routers.pooled_floats());
  for (const Routers::Job& job : routers.jobs()) {
    std::ranges::copy(pooled.first(job.floats), job.work->pooled);
    pooled = pooled.subspan(job.floats);
  }
  routers.for_each([](Router& each) { each.send_outputs(); });
  Buffer outputs(routers.output_floats());
  routers.for_each_sample([&](const Router& each, std::size_t sample, const auto& starts) {
    each.read(sample, starts, outputs.data());
  });
  return outputs;
}

Buffer return_gradients(const Group& group, const Plan& plan, std::span<const std::int64_t> counts,
                        std::span<const float> gradients, float scale) {
  Routers routers(group, plan, counts);
  expect_floats(gradients.size(), routers.output_floats());
  routers.for_each_sample([&](const Router& each, std::size_t sample, const auto& starts) {
    each.write(sample, starts, gradients.data());
  });
  routers.for_each([](Router& each) { each.return_gradients(); });
  Buffer pooled(routers.pooled_floats());
  float* next = pooled.data();
  for (const Routers::Job& job : routers.jobs()) {
    const bool is_replica = plan.layouts[job.shard->table] == embedding::Layout::kReplicated;
    const float factor = is_replica ? 1 : scale;
    next = std::transform(job.work->pooled, job.work->pooled + job.floats, next,
                          [factor](float value) { return value * factor; });
  }
  return pooled;
}

}  // namespace roundel::python

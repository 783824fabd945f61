#include "recommender/run/footprint.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "core/log.h"
#include "recommender/run/job.h"
#include "recommender/run/resources.h"

namespace roundel::recommender {
namespace {

using embedding::Layout;
using embedding::Plan;
using embedding::Shard;

/// In bytes. Doubles, because a model that is refused may not even have a size that fits 64 bits.
struct Footprint {
  double tables = 0;
  double optimizer = 0;
  double dense = 0;
  double activations = 0;
  double mapped = 0;
  double threads = 0;

  [[nodiscard]] double total() const { return tables + optimizer + dense + activations; }
};

constexpr double bytes_of(std::size_t floats) { return static_cast<double>(floats) * 4; }

/// Batches as they are read, routed and sorted, if every bag is as long as its feature's hotness.
double input_bytes(const Plan& plan, std::size_t rank, const data::FeatureSpec& spec,
                   const Model::Options& options) {
  const auto batch = static_cast<double>(options.batch_size);
  const double own = batch / static_cast<double>(plan.ranks.size());
  double words = own * static_cast<double>(spec.numerical.size() + 1);
  // What data-parallel input reads and sends.
  for (const data::CategoricalFeature& feature : spec.categorical) {
    if (plan.ranks.size() > 1) words += own * static_cast<double>(feature.hotness + 1);
  }
  double most_ids = 0;
  double replica_gradients = 0;
  for (const Shard& shard : plan.ranks[rank].shards) {
    const double samples = plan.layouts[shard.table] == Layout::kReplicated ? own : batch;
    const double ids = samples * static_cast<double>(spec.categorical[shard.table].hotness);
    words += ids + samples;
    most_ids = std::max(most_ids, ids);
    if (plan.layouts[shard.table] != Layout::kReplicated) continue;
    // This rank's sums for the rows that it used, and then every rank's.
    replica_gradients += std::min(ids, static_cast<double>(shard.rows)) *
                         bytes_of((shard.columns + 1) * (1 + plan.ranks.size()));
  }
  // Each split has a batch in use and one read ahead.
  return 4 * words * sizeof(float) + replica_gradients +
         static_cast<double>(options.threads) *
             (most_ids * embedding::RowGroups::kBytesPerId + batch * sizeof(float*));
}

Footprint footprint_of(const Architecture& architecture, const Plan& plan, std::size_t rank,
                       const data::FeatureSpec& spec, const Model::Options& options,
                       const TuningMemory& extra) {
  const DenseLayers::Options dense = options.for_dense_layers(plan.ranks.size());
  Footprint footprint{
      .dense = bytes_of(DenseLayers::weight_floats(architecture, dense)),
      .activations =
          bytes_of(DenseLayers::activation_floats(architecture, dense, options.threads)) +
          bytes_of(embedding::Router::floats_needed(plan, rank, options.batch_size)) +
          input_bytes(plan, rank, spec, options),
      .threads = static_cast<double>(options.threads)};
  for (const Shard& shard : plan.ranks[rank].shards) {
    (shard.offloaded ? footprint.mapped : footprint.tables) += bytes_of(shard.size());
    (shard.offloaded ? footprint.mapped : footprint.optimizer) +=
        bytes_of(shard.size() * (options.table_planes() - 1));
  }
  footprint.activations += static_cast<double>(extra.sample_bytes);
  if (extra.best_state) {
    // It counts as the optimizer's.
    footprint.optimizer +=
        footprint.tables + footprint.optimizer +
        bytes_of(Parameters::floats_needed(architecture.layers()) * dense.planes);
    footprint.mapped *= 2;
  }
  return footprint;
}

std::string placement_of(const Plan& plan, std::size_t table) {
  if (plan.layouts[table] == Layout::kReplicated) return "replicated";
  std::string places;
  for (std::size_t rank = 0; rank < plan.ranks.size(); ++rank) {
    const std::vector<Shard>& shards = plan.ranks[rank].shards;
    const auto shard = std::ranges::find(shards, table, &Shard::table);
    if (shard == shards.end()) continue;
    places += fmt::format("{}rank {}", places.empty() ? "" : ", ", rank);
    if (shard->rows < plan.tables[table].rows) {
      places += fmt::format(" rows {}-{}", shard->first_row, shard->first_row + shard->rows - 1);
    }
    if (shard->columns < plan.tables[table].width) {
      places += fmt::format(" columns {}-{}", shard->first_column,
                            shard->first_column + shard->columns - 1);
    }
    if (shard->offloaded) places += " (mapped)";
  }
  return places;
}

void print_tables(const Plan& plan, const data::FeatureSpec& spec, Console& console) {
  std::size_t longest = std::string_view("feature").size();
  for (const auto& feature : spec.categorical) {
    longest = std::max(longest, quote(feature.name).size());
  }
  constexpr std::string_view kRow = "{:>5}  {:<{}} {:>10} {:>6}  {}";
  console.print(fmt::format(kRow, "table", "feature", longest, "rows", "width", "placement"));
  for (std::size_t i = 0; i < plan.tables.size(); ++i) {
    console.print(fmt::format(kRow, i, quote(spec.categorical[i].name), longest,
                              plan.tables[i].rows, plan.tables[i].width, placement_of(plan, i)));
  }
}

void print_ranks(const Group& group, const Footprint& own, Console& console) {
  const std::array row{own.threads,     own.tables,  own.optimizer, own.dense,
                       own.activations, own.total(), own.mapped};
  const Result gathered = group.allgather({view(row)}, {.name = "footprints"});
  const std::span<double> all = gathered.outputs.front().values<double>();
  console.print(
      " rank  threads       tables    optimizer        dense  activations        total"
      " mapped files");
  for (std::size_t first = 0; first < all.size(); first += row.size()) {
    std::string line = fmt::format("{:>5} {:>8}", first / row.size(), all[first]);
    for (const double bytes : all.subspan(first + 1, row.size() - 1)) {
      line += fmt::format(" {:>12}", format_bytes(bytes));
    }
    console.print(line);
  }
}

}  // namespace

void announce_plan(const Group& group, const Architecture& architecture, const Plan& plan,
                   const data::FeatureSpec& spec, const Model::Options& options, Console& console,
                   const TuningMemory& extra) {
  const Footprint own = footprint_of(architecture, plan, static_cast<std::size_t>(group.rank()),
                                     spec, options, extra);
  print_tables(plan, spec, console);
  print_ranks(group, own, console);

  require_room(group, memory_limits(), own.total(),
               "Use more hosts, a smaller --embedding_dim or batch, or a lower "
               "--cpu_offloading_threshold_gb, which keeps tables in files");
  std::vector<Limit> disk;
  agree(group, [&] {
    if (own.mapped > 0) disk.push_back(disk_limit(options.offload_directory));
  });
  require_room(group, disk, own.mapped, "Choose another --offload_dir");
}

}  // namespace roundel::recommender

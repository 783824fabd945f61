#include "recommender/run/footprint.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "core/log.h"
#include "recommender/cpu/cpu_model.h"
#include "recommender/cuda/gpu_model.h"
#include "recommender/run/gpu_check.h"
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
  /// The offloaded shards: mapped files, or beside a GPU pinned host memory.
  double offloaded = 0;
  double threads = 0;

  [[nodiscard]] double total() const { return tables + optimizer + dense + activations; }
};

constexpr double bytes_of(std::size_t floats) { return static_cast<double>(floats) * 4; }

/// For each rank. NCCL and cuBLASLt may still grow, as they meet other sizes.
constexpr double kGpuHeadroom = 512 << 20;

std::size_t plane_floats(const Workload& workload) {
  return Parameters::floats_needed(workload.architecture.layers());
}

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

/// Of the weights, and of what goes with them but for the dense layers' own.
Footprint weights_of(const Workload& workload, const Plan& plan) {
  const Model::Options& options = workload.options;
  Footprint footprint{.threads = static_cast<double>(options.threads)};
  for (const Shard& shard : plan.ranks[static_cast<std::size_t>(workload.group.rank())].shards) {
    (shard.offloaded ? footprint.offloaded : footprint.tables) += bytes_of(shard.size());
    (shard.offloaded ? footprint.offloaded : footprint.optimizer) +=
        bytes_of(shard.size() * (options.table_planes() - 1));
  }
  if (options.keeps_state) {
    // It counts as the optimizer's.
    footprint.optimizer += footprint.tables + footprint.optimizer +
                           bytes_of(plane_floats(workload) * options.dense_planes());
    footprint.offloaded *= 2;
  }
  return footprint;
}

Footprint footprint_on_cpu(const Workload& workload, const Plan& plan) {
  const auto& [group, backend, architecture, spec, options, sample_bytes] = workload;
  const auto rank = static_cast<std::size_t>(group.rank());
  const DenseLayers::Options dense = CpuModel::dense_options(options, plan.ranks.size());
  Footprint footprint = weights_of(workload, plan);
  footprint.dense = bytes_of(DenseLayers::weight_floats(architecture, dense));
  footprint.activations =
      bytes_of(DenseLayers::activation_floats(architecture, dense, options.threads)) +
      bytes_of(embedding::Router::floats_needed(plan, rank, options.batch_size)) +
      input_bytes(plan, rank, spec, options) + static_cast<double>(sample_bytes);
  return footprint;
}

gpu::MemoryUse measure_on_gpu(const Workload& workload, const Plan& plan) {
  Model::Options options = workload.options;
  options.threads = 1;
  gpu::MemoryUse use;
  Trace trace;
  agree(workload.group, [&] {
    const gpu::GpuModel counted(*workload.backend.device(), workload.group, workload.architecture,
                                plan, options, trace, &use);
  });
  return use;
}

/// Ranks that share a GPU each get an equal part of what is free on it.
void offload_to_fit(const Workload& workload, const Limit& limit, Plan& plan) {
  const auto rank = static_cast<std::size_t>(workload.group.rank());
  const double share =
      limit.bytes / sum_by_key(workload.group, {limit.key}, 1).front() - kGpuHeadroom;
  Plan bare = plan;
  offload_beyond(bare, rank, 0);
  double room = share - measure_on_gpu(workload, bare).on_gpu;
  // Each array may take most of a page more than its size.
  const double copies = workload.options.keeps_state ? 2 : 1;
  room -= copies * gpu::kPageBytes * static_cast<double>(plan.ranks[rank].lookups.size());
  double resident = 0;
  for (const embedding::Lookup& lookup : plan.ranks[rank].lookups) {
    const Shard& shard = plan.ranks[rank].shards[lookup.shard];
    if (!shard.offloaded) resident += static_cast<double>(shard.size());
  }
  const std::array budget{static_cast<std::size_t>(
      std::clamp(room / copies / bytes_of(workload.options.table_planes()), 0.0, resident))};
  const Result all = workload.group.allgather({view(budget)}, {.name = "budgets"});
  for (std::size_t each = 0; each < plan.ranks.size(); ++each) {
    offload_beyond(plan, each, all.outputs.front().values<std::size_t>()[each]);
  }
}

std::string placement_of(const Plan& plan, std::size_t table, bool on_gpu) {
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
    if (shard->offloaded) places += on_gpu ? " (pinned)" : " (mapped)";
  }
  return places;
}

void print_tables(const Plan& plan, const data::FeatureSpec& spec, bool on_gpu, Console& console) {
  std::size_t longest = std::string_view("feature").size();
  for (const auto& feature : spec.categorical) {
    longest = std::max(longest, quote(feature.name).size());
  }
  constexpr std::string_view kRow = "{:>5}  {:<{}} {:>10} {:>6}  {}";
  console.print(fmt::format(kRow, "table", "feature", longest, "rows", "width", "placement"));
  for (std::size_t i = 0; i < plan.tables.size(); ++i) {
    console.print(fmt::format(kRow, i, quote(spec.categorical[i].name), longest,
                              plan.tables[i].rows, plan.tables[i].width,
                              placement_of(plan, i, on_gpu)));
  }
}

void print_ranks(const Group& group, const Footprint& own, bool on_gpu, Console& console) {
  const std::array row{own.threads,     own.tables,  own.optimizer, own.dense,
                       own.activations, own.total(), own.offloaded};
  const Result gathered = group.allgather({view(row)}, {.name = "footprints"});
  const std::span<double> all = gathered.outputs.front().values<double>();
  console.print(fmt::format(
      " rank  threads       tables    optimizer        dense  activations {:>12} {:>12}",
      on_gpu ? "on the GPU" : "total", on_gpu ? "pinned" : "mapped files"));
  for (std::size_t first = 0; first < all.size(); first += row.size()) {
    std::string line = fmt::format("{:>5} {:>8}", first / row.size(), all[first]);
    for (const double bytes : all.subspan(first + 1, row.size() - 1)) {
      line += fmt::format(" {:>12}", format_bytes(bytes));
    }
    console.print(line);
  }
}

void settle_on_cpu(const Workload& workload, const Plan& plan, Console& console) {
  const Group& group = workload.group;
  const Footprint own = footprint_on_cpu(workload, plan);
  print_tables(plan, workload.spec, /*on_gpu=*/false, console);
  print_ranks(group, own, /*on_gpu=*/false, console);

  require_room(group, memory_limits(), own.total(),
               "Use more hosts, a smaller --embedding_dim or batch, or a lower "
               "--cpu_offloading_threshold_gb, which keeps tables in files");
  std::vector<Limit> disk;
  agree(group, [&] {
    if (own.offloaded > 0) disk.push_back(disk_limit(workload.options.offload_directory));
  });
  require_room(group, disk, own.offloaded, "Choose another --offload_dir");
}

void settle_on_gpu(const Workload& workload, Plan& plan, Console& console) {
  const auto& [group, backend, architecture, spec, options, sample_bytes] = workload;
  // First, since it also connects the GPUs and loads the kernels, which takes memory.
  check_against_cpu(*backend.device(), group, architecture.interaction, options);
  const Limit limit{.key = backend.device()->identity(),
                    .description = backend.device()->name() + " has",
                    .bytes = static_cast<double>(gpu::Device::free_bytes())};
  offload_to_fit(workload, limit, plan);
  const gpu::MemoryUse use = measure_on_gpu(workload, plan);
  Footprint own = weights_of(workload, plan);
  own.dense = bytes_of(plane_floats(workload) * (options.dense_planes() + 1));
  own.activations = use.on_gpu - own.total();
  own.offloaded = use.pinned;
  print_tables(plan, spec, /*on_gpu=*/true, console);
  print_ranks(group, own, /*on_gpu=*/true, console);

  require_room(
      group, {limit}, use.on_gpu + kGpuHeadroom,
      fmt::format("That includes {} of room to spare for each rank. Free the GPU, put fewer ranks "
                  "on it, or use a smaller batch or --cpu",
                  format_bytes(kGpuHeadroom)));
  const auto rank = static_cast<std::size_t>(group.rank());
  require_room(group, memory_limits(),
               use.pinned + own.dense + input_bytes(plan, rank, spec, options) +
                   static_cast<double>(sample_bytes),
               "Use more GPUs or hosts, a smaller --embedding_dim, or --cpu, under which offloaded "
               "tables are files");
}

}  // namespace

void settle_plan(const Workload& workload, Plan& plan, Console& console) {
  if (workload.backend.device() != nullptr) {
    settle_on_gpu(workload, plan, console);
  } else {
    settle_on_cpu(workload, plan, console);
  }
}

}  // namespace roundel::recommender

#include "recommender/run/session.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <string>
#include <system_error>

#include <fmt/core.h>

#include "core/log.h"
#include "embedding/random.h"
#include "recommender/checkpoint/checkpoint.h"
#include "recommender/cuda/device.h"
#include "recommender/model/initialization.h"
#include "recommender/run/job.h"
#include "recommender/run/resources.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostThreadsForInput = 8;

Precision precision_for(const Settings& settings, const Backend& backend, Console& console) {
  if (settings.emulate_bf16 && backend.device() == nullptr) return Precision::kEmulatedBfloat16;
  return settings.amp || settings.emulate_bf16 ? backend.mixed_precision(console)
                                               : Precision::kFloat32;
}

/// Stops the job with `complaint` unless every rank has rank 0's `value`.
void require_same(const Group& group, const std::string& value, std::string_view complaint) {
  const std::string expected = broadcast_text(group, value);
  agree(group, [&] {
    if (value == expected) return;
    throw UsageError(fmt::format("ranks 0 and {} {}", group.rank(), complaint));
  });
}

}  // namespace

Session::Session(const Runtime& runtime, const Settings& settings, std::vector<LogEntry> parameters,
                 Console& console)
    : group_(runtime.world()),
      console_(console),
      blueprint_(group_, settings, console),
      settings_(blueprint_.settings),
      manifest_(blueprint_.manifest),
      backend_(runtime, settings.cpu) {
  const std::size_t available = threads_available(group_);
  const auto asked = static_cast<std::size_t>(settings_.intra_op_parallelism.value_or(0));
  const std::size_t threads = asked > 0 ? asked : available;
  // A GPU's host only reads batches and copies them, and gives each job half of its threads.
  const bool on_gpu = backend_.device() != nullptr;
  const std::size_t half = std::clamp<std::size_t>(threads / 2, 1, kMostThreadsForInput);
  open_feeds(on_gpu ? half : 1);
  announce_choices(parameters);
  console_.print(backend_.description());
  parameters.push_back({"device", on_gpu ? backend_.device()->name() : "CPU"});
  if (on_gpu && settings_.given.contains("offload_dir")) {
    console_.note("--offload_dir has no effect: a GPU's offloaded tables lie in host memory");
  }
  const Model::Options options = model_options(runtime.placement(), on_gpu ? half : threads);
  settle_plan({.group = group_,
               .backend = backend_,
               .architecture = manifest_.architecture,
               .spec = blueprint_.dataset->spec(),
               .options = options,
               .sample_bytes = sampling_bytes()},
              blueprint_.plan, console_);
  agree(group_, [&] {
    open_outputs();
    log_->write_parameters(parameters);
  });
  build_model(options);
  // Only now, when the files of every rank's offloaded tables have taken their room.
  agree(group_, [&] {
    if (store_) require_room_to_save(settings_.save_checkpoint_path.value_or(""));
  });
  if (blueprint_.checkpoint) {
    blueprint_.checkpoint->load(*model_);
    console_.print(fmt::format("Restored step {}", manifest_.position.step));
  } else {
    if (!settings.seed) console_.print(fmt::format("Using --seed {}", manifest_.seed));
  }
  initialize_weights();
}

void Session::announce_choices(std::vector<LogEntry>& parameters) {
  if (!blueprint_.tuning) return;
  const std::vector<LogEntry>& chosen = blueprint_.tuning->chosen;
  for (LogEntry& parameter : parameters) {
    const auto choice = std::ranges::find(chosen, parameter.key, &LogEntry::key);
    if (choice != chosen.end()) parameter = *choice;
  }
  console_.print(
      fmt::format("Chosen for {} samples: {}", blueprint_.survey->samples, as_flags(chosen)));
  if (!validation_feed_) return;
  console_.print(fmt::format("{} of them, {}, are held out to find the best weights{}",
                             validation_feed_->samples(),
                             blueprint_.keeps_order ? "the last" : "drawn at random",
                             blueprint_.tuning->stages.empty() ? "" : " and the time to stop"));
}

std::size_t Session::sampling_bytes() const {
  if (!blueprint_.tuning) return 0;
  const std::size_t each = data::sample_bytes(blueprint_.dataset->spec());
  return std::min(train_feed_->samples() * each, data::Sampling().window_bytes) +
         (validation_feed_ ? validation_feed_->samples() * each : 0);
}

void Session::build_model(const Model::Options& options) {
  model_ = backend_.make_model(manifest_.architecture, blueprint_.plan, options, trace_);
  if (!blueprint_.tuning) return;
  stopping_ = std::make_unique<EarlyStopping>(*model_, manifest_, blueprint_.tuning->stages);
  agree(group_, [&] {
    for (const std::size_t table : find_sample_ids(*blueprint_.dataset)) {
      model_->freeze(table);
      console_.print(fmt::format("{} is not trained on: hardly any of its ids comes twice",
                                 quote(blueprint_.dataset->spec().categorical[table].name)));
    }
  });
}

void Session::initialize_weights() {
  const auto seed = static_cast<std::uint64_t>(manifest_.seed);
  const bool zeros = settings_.embedding_zeros_initializer;
  const bool late = blueprint_.tuning && settings_.embedding_trainable && !zeros;
  if (late) model_->randomize_on_first_update(~seed, kFirstRowBound);
  if (!blueprint_.restored) {
    model_->randomize(seed, zeros || late);
    if (blueprint_.tuning) {
      start_nearly_linear(model_->parameters(), manifest_.architecture,
                          blueprint_.survey->log_odds());
    }
  }
  model_->prepare();
  if (stopping_) stopping_->begin();
}

void Session::open_feeds(std::size_t readers) {
  const auto open = [&](data::Split split, std::int64_t batch_size, bool required,
                        const std::optional<Feed::Part>& part) {
    auto feed = std::make_unique<Feed>(*blueprint_.dataset, split, blueprint_.plan, group_.rank(),
                                       Feed::Options{static_cast<std::size_t>(batch_size),
                                                     settings_.data_parallel_input, readers, part});
    if (required && feed->samples() == 0) {
      throw UsageError(fmt::format("the {} split has no samples", name_of(split)));
    }
    return feed;
  };
  agree(group_, [&] {
    std::optional<Feed::Part> part;
    if (const auto& tuning = blueprint_.tuning) {
      part = {.sampling = {
                  .seed = embedding::random_bits(static_cast<std::uint64_t>(manifest_.seed), ~0ULL),
                  .period = tuning->holdout_period,
                  .keep_order = blueprint_.keeps_order}};
    }
    if (settings_.training())
      train_feed_ = open(data::Split::kTrain, settings_.batch_size, true, part);
    if (part && part->sampling.period > 0) {
      part->held_out = true;
      validation_feed_ = open(data::Split::kTrain, settings_.valid_batch_size, true, part);
    }
    test_feed_ = open(data::Split::kTest, settings_.valid_batch_size,
                      !settings_.training() || settings_.predictions, std::nullopt);
  });
  if (group_.size() == 1) return;
  // Hosts may each have their own copy of the data.
  Manifest model = manifest_;
  model.train_data.clear();
  require_same(group_, format_manifest(model), "differ in their feature spec or model flags");
  if (train_feed_) require_same_data(data::Split::kTrain, *train_feed_);
  require_same_data(data::Split::kTest, *test_feed_);
}

void Session::require_same_data(data::Split split, const Feed& feed) {
  require_same(group_, fmt::format("{} {}", feed.samples(), feed.batch_size()),
               fmt::format("differ in the length or batch size of the {} split", name_of(split)));
  std::uint32_t checksum = 0;
  agree(group_, [&] { checksum = blueprint_.dataset->spot_checksum(split, feed.batch_size()); });
  const bool surveyed = split == data::Split::kTrain && blueprint_.survey;
  require_same(group_, surveyed ? blueprint_.survey->fingerprint : std::to_string(checksum),
               fmt::format("differ in the samples of the {} split; give every host the same files",
                           name_of(split)));
}

std::optional<std::string> Session::lack_of_room(const fs::path& directory, double saves) const {
  const Limit disk = disk_limit(directory);
  const double bytes = checkpoint_bytes(manifest_) + blueprint_.kept_preparation.unsaved_bytes();
  if (saves * bytes <= disk.bytes) return std::nullopt;
  const bool offloads =
      backend_.device() == nullptr &&
      std::ranges::any_of(blueprint_.plan.ranks, [](const embedding::RankPlan& rank) {
        return std::ranges::any_of(rank.shards, &embedding::Shard::offloaded);
      });
  const bool shared = offloads && fs::is_directory(settings_.offload_dir) &&
                      disk_limit(settings_.offload_dir).key == disk.key;
  return fmt::format("a checkpoint takes {}, and {} only {} free{}", format_bytes(bytes),
                     disk.description, format_bytes(disk.bytes),
                     shared ? " beside the offloaded tables in --offload_dir" : "");
}

void Session::open_store(const fs::path& directory) {
  store_ = std::make_unique<CheckpointStore>(
      directory, [this](const std::string& note) { console_.note(note); });
  const bool first_save = holds_no_save(directory);
  const auto spared =
      store_->spare_unless(blueprint_.checkpoint ? blueprint_.checkpoint->folder() : "");
  if (spared) {
    console_.note(fmt::format("this run does not resume from {}, which is kept until you remove it",
                              quote_path(*spared)));
  }
  adds_a_save_ = first_save || spared;
}

void Session::require_room_to_save(const fs::path& directory) {
  if (const auto lack = lack_of_room(directory, 1)) throw UsageError(*lack);
  if (const auto lack = lack_of_room(directory, 2); lack && adds_a_save_) {
    console_.note(*lack + ": a second save, which needs room beside the first, will fail");
  }
}

void Session::open_outputs() {
  if (const auto start = settings_.profiler_start_step) {
    const bool given = settings_.given.contains("profiled_rank");
    if (given && settings_.profiled_rank >= group_.size()) {
      throw UsageError(fmt::format("--profiled_rank is {}, but the last rank is {}",
                                   settings_.profiled_rank, group_.size() - 1));
    }
    if (group_.rank() == std::min<std::int64_t>(settings_.profiled_rank, group_.size() - 1)) {
      trace_.enable(fs::path(settings_.profiler_dir) / "trace.json", group_.rank(),
                    static_cast<std::size_t>(*start));
    }
  }
  if (const auto& path = settings_.save_checkpoint_path;
      path && settings_.training() && group_.rank() == 0) {
    open_store(*path);
  }
  if (const auto& path = settings_.predictions; path && group_.rank() == 0) {
    // The finished file is renamed into place, which would replace a link or a device.
    std::error_code error;
    const fs::file_status status = fs::symlink_status(*path, error);
    const fs::path parent = fs::path(*path).parent_path();
    if (path->empty() || (fs::exists(status) && !fs::is_regular_file(status)) ||
        (!parent.empty() && !fs::is_directory(parent, error))) {
      throw UsageError(
          fmt::format("--predictions must name a plain file in an existing "
                      "directory, not {}",
                      quote_path(*path)));
    }
    predictions_ = std::make_unique<AtomicFile>(*path);
  }
  log_ = std::make_unique<RunLog>(group_.rank(), settings_.log_path, console_);
}

Model::Options Session::model_options(const Placement& placement, std::size_t threads) {
  std::vector<std::size_t> hotness;
  for (const data::CategoricalFeature& feature : blueprint_.dataset->spec().categorical) {
    hotness.push_back(static_cast<std::size_t>(feature.hotness));
  }
  return {
      .trains = settings_.training(),
      .optimizer =
          manifest_.dense_moments ? embedding::Optimizer::kAdam : embedding::Optimizer::kSgd,
      .train_tables = settings_.embedding_trainable,
      .precision = precision_for(settings_, backend_, console_),
      .threads = threads,
      .batch_size = std::max({test_feed_->batch_size(), train_feed_ ? train_feed_->batch_size() : 0,
                              validation_feed_ ? validation_feed_->batch_size() : 0}),
      .hotness = std::move(hotness),
      .keeps_state = blueprint_.tuning != nullptr,
      .overlap = placement.local_size < placement.size,
      .offload_directory = settings_.offload_dir};
}

void Session::run() {
  if (settings_.training()) {
    log_->write_results(train());
  } else {
    log_->write_results(settings_.mode == "eval" ? test() : measure_inference());
  }
  if (!trace_.finish()) {
    Console(0, "").note("no trace was written: the run ended before --profiler_start_step");
  }
  // A rank that left early would look lost to one that is still writing.
  group_.barrier();
}

// Every rank has the same loss, so all stop here together.
void Session::require_finite(double loss, std::string_view what, std::size_t steps_ago) {
  if (std::isfinite(loss)) return;
  console_.erase_bar();
  agree(group_, [&] {
    throw Error(fmt::format(
        "the {} loss is {} after {} steps, so the run stops and nothing is overwritten; try a "
        "lower --learning_rate or more --warmup_steps",
        what, std::abs(loss), manifest_.position.step - steps_ago));
  });
}

std::size_t Session::print_period() const {
  return std::max<std::size_t>(1, static_cast<std::size_t>(std::llround(settings_.print_freq)));
}

}  // namespace roundel::recommender

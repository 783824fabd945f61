#include "recommender/run/session.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <string>
#include <system_error>

#include <fmt/core.h>

#include "core/log.h"
#include "core/threads.h"
#include "embedding/random.h"
#include "recommender/checkpoint/checkpoint.h"
#include "recommender/cpu/initialization.h"
#include "recommender/run/job.h"
#include "recommender/run/resources.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;

Precision precision_for(const Settings& settings, Console& console) {
  if (settings.emulate_bf16) return Precision::kEmulatedBfloat16;
  if (!settings.amp) return Precision::kFloat32;
  if (has_bfloat16()) return Precision::kBfloat16;
  console.note("--amp has no effect: this CPU has no bf16 instructions, so training is in float32");
  return Precision::kFloat32;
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
      manifest_(blueprint_.manifest) {
  open_feeds();
  announce_choices(parameters);
  const Model::Options options = model_options(runtime.placement());
  announce_plan(group_, manifest_.architecture, blueprint_.plan, blueprint_.dataset->spec(),
                options, console_, tuning_memory());
  agree(group_, [&] {
    open_outputs();
    log_->write_parameters(parameters);
  });
  agree(group_, [&] { build_model(options); });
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

TuningMemory Session::tuning_memory() const {
  if (!blueprint_.tuning) return {};
  const std::size_t each = data::sample_bytes(blueprint_.dataset->spec());
  return {.best_state = true,
          .sample_bytes = std::min(train_feed_->samples() * each, data::Sampling().window_bytes) +
                          (validation_feed_ ? validation_feed_->samples() * each : 0)};
}

void Session::build_model(const Model::Options& options) {
  try {
    model_ =
        std::make_unique<Model>(group_, manifest_.architecture, blueprint_.plan, options, trace_);
  } catch (const ThreadStartError& error) {
    throw Error(fmt::format("{}. This rank would have {} threads; lower --intra_op_parallelism",
                            error.what(), options.threads));
  }
  if (!blueprint_.tuning) return;
  stopping_ = std::make_unique<EarlyStopping>(*model_, manifest_, blueprint_.tuning->stages);
  for (const std::size_t table : find_sample_ids(*blueprint_.dataset)) {
    model_->tables().freeze(table);
    console_.print(fmt::format("{} is not trained on: hardly any of its ids comes twice",
                               quote(blueprint_.dataset->spec().categorical[table].name)));
  }
}

void Session::initialize_weights() {
  const auto seed = static_cast<std::uint64_t>(manifest_.seed);
  const bool zeros = settings_.embedding_zeros_initializer;
  const bool late = blueprint_.tuning && settings_.embedding_trainable && !zeros;
  if (late) model_->tables().randomize_on_first_update(~seed, kFirstRowBound);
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

void Session::open_feeds() {
  const auto open = [&](data::Split split, std::int64_t batch_size, bool required,
                        const std::optional<Feed::Part>& part) {
    auto feed =
        std::make_unique<Feed>(*blueprint_.dataset, split, static_cast<std::size_t>(batch_size),
                               blueprint_.plan, group_.rank(), settings_.data_parallel_input, part);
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

Model::Options Session::model_options(const Placement& placement) {
  const std::size_t available = threads_available(group_);
  const std::int64_t asked = settings_.intra_op_parallelism.value_or(0);
  return {
      .optimizer =
          manifest_.dense_moments ? embedding::Optimizer::kAdam : embedding::Optimizer::kSgd,
      .train_tables = settings_.embedding_trainable,
      .precision = precision_for(settings_, console_),
      .threads = asked > 0 ? static_cast<std::size_t>(asked) : available,
      .batch_size = std::max({test_feed_->batch_size(), train_feed_ ? train_feed_->batch_size() : 0,
                              validation_feed_ ? validation_feed_->batch_size() : 0}),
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
void Session::require_finite(double loss, std::string_view what) {
  if (std::isfinite(loss)) return;
  console_.erase_bar();
  agree(group_, [&] {
    throw Error(fmt::format(
        "the {} loss is {} after {} steps, so the run stops and nothing is overwritten; try a "
        "lower --learning_rate or more --warmup_steps",
        what, std::abs(loss), manifest_.position.step));
  });
}

std::size_t Session::print_period() const {
  return std::max<std::size_t>(1, static_cast<std::size_t>(std::llround(settings_.print_freq)));
}

}  // namespace roundel::recommender

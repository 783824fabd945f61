#include "recommender/session.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <string>
#include <system_error>

#include <fmt/core.h>

#include "recommender/checkpoint.h"
#include "recommender/footprint.h"
#include "recommender/job.h"
#include "recommender/resources.h"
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

Session::Session(const Runtime& runtime, const Settings& settings,
                 const std::vector<LogEntry>& parameters, Console& console)
    : group_(runtime.world()),
      settings_(settings),
      console_(console),
      blueprint_(group_, settings, console),
      manifest_(blueprint_.manifest) {
  open_feeds();
  const Model::Options options = model_options(runtime.placement());
  announce_plan(group_, manifest_.architecture, blueprint_.plan, blueprint_.dataset->spec(),
                options, console_);
  agree(group_, [&] {
    open_outputs();
    log_->write_parameters(parameters);
  });
  agree(group_, [&] {
    model_ =
        std::make_unique<Model>(group_, manifest_.architecture, blueprint_.plan, options, trace_);
  });
  if (blueprint_.checkpoint) {
    blueprint_.checkpoint->load(*model_);
    console_.print(fmt::format("Restored step {}", manifest_.position.step));
  } else {
    if (!settings.seed) console_.print(fmt::format("Using --seed {}", manifest_.seed));
    model_->randomize(static_cast<std::uint64_t>(manifest_.seed),
                      settings.embedding_zeros_initializer);
  }
  model_->prepare();
}

void Session::open_feeds() {
  const auto open = [&](data::Split split, std::int64_t batch_size, bool required) {
    auto feed =
        std::make_unique<Feed>(*blueprint_.dataset, split, static_cast<std::size_t>(batch_size),
                               blueprint_.plan, group_.rank(), settings_.data_parallel_input);
    if (required && feed->samples() == 0) {
      throw UsageError(fmt::format("the {} split has no samples", name_of(split)));
    }
    return feed;
  };
  agree(group_, [&] {
    if (settings_.training()) train_feed_ = open(data::Split::kTrain, settings_.batch_size, true);
    test_feed_ = open(data::Split::kTest, settings_.valid_batch_size,
                      !settings_.training() || settings_.predictions);
  });
  if (group_.size() == 1) return;
  // Hosts may each have their own copy of the data.
  require_same(group_, format_manifest(manifest_), "differ in their feature spec or model flags");
  if (train_feed_) require_same_data(data::Split::kTrain, *train_feed_);
  require_same_data(data::Split::kTest, *test_feed_);
}

void Session::require_same_data(data::Split split, const Feed& feed) {
  require_same(group_, fmt::format("{} {}", feed.samples(), feed.batch_size()),
               fmt::format("differ in the length or batch size of the {} split", name_of(split)));
  std::uint32_t checksum = 0;
  agree(group_, [&] { checksum = blueprint_.dataset->spot_checksum(split, feed.batch_size()); });
  require_same(group_, std::to_string(checksum),
               fmt::format("differ in the samples of the {} split; give every host the same files",
                           name_of(split)));
}

std::optional<std::string> Session::lack_of_room(const fs::path& directory, double saves) const {
  const Limit disk = disk_limit(directory);
  const double bytes = checkpoint_bytes(manifest_) + blueprint_.kept_preparation.unsaved_bytes();
  if (saves * bytes <= disk.bytes) return std::nullopt;
  return fmt::format("a checkpoint takes {}, and {} only {} free", format_bytes(bytes),
                     disk.description, format_bytes(disk.bytes));
}

void Session::open_store(const fs::path& directory) {
  store_ = std::make_unique<CheckpointStore>(
      directory, [this](const std::string& note) { console_.note(note); });
  const bool first_save = holds_no_save(directory);
  const auto spared =
      store_->spare_unless(blueprint_.checkpoint ? blueprint_.checkpoint->folder() : "");
  if (spared) {
    console_.note(fmt::format("this run does not resume from {}, which is kept until you remove it",
                              data::quote_path(*spared)));
  }
  if (const auto lack = lack_of_room(directory, 1)) throw UsageError(*lack);
  if (const auto lack = lack_of_room(directory, 2); lack && (first_save || spared)) {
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
                      data::quote_path(*path)));
    }
    predictions_ = std::make_unique<data::AtomicFile>(*path);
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
      .batch_size = std::max(test_feed_->batch_size(), train_feed_ ? train_feed_->batch_size() : 0),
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

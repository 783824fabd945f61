#include "recommender/run/blueprint.h"

#include <algorithm>
#include <charconv>
#include <random>
#include <sstream>
#include <string>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "core/environment.h"
#include "core/log.h"
#include "data/preparation.h"
#include "os/file.h"
#include "os/text_input.h"
#include "recommender/checkpoint/checkpoint_store.h"
#include "recommender/checkpoint/json.h"
#include "recommender/run/job.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxJsonBytes = std::size_t{16} << 20;

data::Dataset open_dataset(const Settings& settings, std::int64_t seed) {
  const data::Format format = data::parse_format(settings.dataset_type);
  const data::SyntheticOptions synthetic{
      .seed = static_cast<std::uint64_t>(seed),
      .train_batches = static_cast<std::size_t>(settings.synthetic_dataset_train_batches),
      .test_batches = static_cast<std::size_t>(settings.synthetic_dataset_valid_batches)};
  if (format == data::Format::kSynthetic && !synthetic_from_spec(settings)) {
    return {
        data::synthetic_spec(settings.synthetic_dataset_cardinalities,
                             settings.synthetic_dataset_hotness, settings.synthetic_dataset_alpha,
                             settings.synthetic_dataset_num_numerical_features),
        synthetic};
  }
  const fs::path spec = fs::path(settings.dataset_path.value_or("")) / settings.feature_spec;
  if (std::error_code error; fs::is_regular_file(settings.dataset_path.value_or(""), error)) {
    throw UsageError(fmt::format(
        "--dataset_path {} is a file; give the directory that `roundel data csv` makes of it",
        quote(settings.dataset_path.value_or(""))));
  }
  try {
    return {format, spec, synthetic};
  } catch (const UsageError& error) {
    if (format != data::Format::kSplitBinary ||
        !is_present(spec.parent_path() / "train/length.json")) {
      throw;
    }
    throw UsageError(
        fmt::format("{}; the files beside it are TFRecords, so give --dataset_type split_tfrecords",
                    error.what()));
  }
}

std::optional<fs::path> data_directory(const Settings& settings) {
  if (data::parse_format(settings.dataset_type) == data::Format::kSynthetic) return std::nullopt;
  return (fs::path(settings.dataset_path.value_or(".")) / settings.feature_spec).parent_path();
}

/// Empty unless `text` is positive numbers between commas.
std::vector<std::size_t> parse_list(const std::string& text) {
  std::vector<std::size_t> numbers;
  std::istringstream items(text + ",");
  for (std::string item; std::getline(items, item, ',');) {
    item.erase(item.find_last_not_of(' ') + 1).erase(0, item.find_first_not_of(' '));
    std::size_t number = 0;
    const char* end = item.data() + item.size();
    if (std::from_chars(item.data(), end, number).ptr != end || number == 0) return {};
    numbers.push_back(number);
  }
  return numbers;
}

std::vector<std::size_t> table_widths(const std::string& flag, std::size_t tables) {
  std::vector<std::size_t> widths = parse_list(flag);
  if (std::error_code error; widths.size() == 1) {
    widths.resize(tables, widths.front());
  } else if (fs::exists(flag, error)) {
    widths = parse_json_widths(read_text_file(flag, kMaxJsonBytes), quote(flag));
  } else if (widths.empty()) {
    throw UsageError(fmt::format(
        "--embedding_dim {} is not a positive width, a list of them, or a file", quote(flag)));
  }
  if (widths.size() != tables) {
    throw UsageError(fmt::format("--embedding_dim gives {} widths, but the data set has {} tables",
                                 widths.size(), tables));
  }
  return widths;
}

Architecture architecture_for(const Settings& settings, const data::FeatureSpec& spec) {
  Architecture architecture{
      .numerical_features = spec.numerical.size(),
      .bottom = {settings.bottom_mlp_dims.begin(), settings.bottom_mlp_dims.end()},
      .top = {settings.top_mlp_dims.begin(), settings.top_mlp_dims.end()}};
  if (settings.interaction == "cross") {
    architecture.interaction = Interaction::kCross;
    architecture.cross_layers = static_cast<std::size_t>(settings.num_cross_layers);
    architecture.projection = static_cast<std::size_t>(settings.cross_layer_projection_dim);
  }
  const std::vector<std::size_t> widths =
      table_widths(settings.embedding_dim, spec.categorical.size());
  for (std::size_t i = 0; i < widths.size(); ++i) {
    architecture.tables.push_back(
        {.rows = static_cast<std::size_t>(spec.categorical[i].cardinality), .width = widths[i]});
  }
  return architecture;
}

void check_fit(const Architecture& saved, const data::FeatureSpec& spec) {
  if (saved.numerical_features != spec.numerical.size() ||
      saved.tables.size() != spec.categorical.size()) {
    throw UsageError(
        fmt::format("the checkpoint has {} numerical and {} categorical features, but the data set "
                    "has {} and {}",
                    saved.numerical_features, saved.tables.size(), spec.numerical.size(),
                    spec.categorical.size()));
  }
  for (std::size_t i = 0; i < saved.tables.size(); ++i) {
    const data::CategoricalFeature& feature = spec.categorical[i];
    if (std::cmp_equal(saved.tables[i].rows, feature.cardinality)) continue;
    throw UsageError(
        fmt::format("table {} of the checkpoint has {} rows, but {} has a cardinality of {}", i,
                    saved.tables[i].rows, quote(feature.name), feature.cardinality));
  }
}

void note_overridden(const Architecture& saved, const Architecture& asked, const Settings& settings,
                     Console& console) {
  const auto check = [&](const std::string& flag, bool same) {
    if (same || !settings.given.contains(flag)) return;
    console.note(fmt::format("--{} has no effect: the checkpoint's architecture is used", flag));
  };
  check("bottom_mlp_dims", saved.bottom == asked.bottom);
  check("top_mlp_dims", saved.top == asked.top);
  check("embedding_dim", saved.tables == asked.tables);
  check("interaction", saved.interaction == asked.interaction);
  check("num_cross_layers", std::cmp_equal(saved.cross_layers, settings.num_cross_layers));
  check("cross_layer_projection_dim",
        std::cmp_equal(saved.projection, settings.cross_layer_projection_dim));
}

Sharding sharding_for(const Settings& settings, const std::optional<Manifest>& restored) {
  Sharding sharding = restored ? restored->sharding : Sharding{};
  const auto take = [&](const char* flag, auto& field, const auto& value) {
    if (!restored || settings.given.contains(flag)) field = value;
  };
  take("dist_strategy", sharding.dist_strategy, settings.dist_strategy);
  take("column_slice_threshold", sharding.column_slice_threshold, settings.column_slice_threshold);
  take("row_slice_threshold", sharding.row_slice_threshold, settings.row_slice_threshold);
  take("data_parallel_threshold", sharding.data_parallel_threshold,
       settings.data_parallel_threshold.value_or(0));
  take("cpu_offloading_threshold_gb", sharding.cpu_offloading_threshold_gb,
       settings.cpu_offloading_threshold_gb);
  return sharding;
}

/// Whether the launcher has run this command before, and it failed.
bool is_restart() {
  const auto count = Environment::of_this_process().get("ROUNDEL_RESTART_COUNT");
  return count && count->value != "0";
}

std::optional<std::string> path_to_restore(const Settings& settings, Console& console) {
  const auto& restore = settings.restore_checkpoint_path;
  const auto& save = settings.save_checkpoint_path;
  if (!settings.training() || !save) return restore;
  if (is_restart() && holds_save_of_last_run(*save)) {
    console.note(fmt::format("the job was restarted, so it resumes from {}", quote_path(*save)));
    return save;
  }
  // So one command serves a job's first start and each time that it is requeued.
  if (restore && same_directory(*restore, *save) && holds_no_save(*save)) {
    console.note(
        fmt::format("{} has no checkpoint yet, so training starts afresh", quote_path(*restore)));
    return std::nullopt;
  }
  return restore;
}

}  // namespace

embedding::PlanOptions plan_options(const Sharding& sharding) {
  constexpr std::size_t kFloatsPerGigabyte = 1'000'000'000 / sizeof(float);
  return {.strategy = embedding::parse_strategy(sharding.dist_strategy),
          .column_slice_threshold = static_cast<std::size_t>(sharding.column_slice_threshold),
          .row_slice_threshold = static_cast<std::size_t>(sharding.row_slice_threshold),
          .data_parallel_threshold = static_cast<std::size_t>(sharding.data_parallel_threshold),
          .resident_budget =
              static_cast<std::size_t>(sharding.cpu_offloading_threshold_gb) * kFloatsPerGigabyte};
}

bool synthetic_from_spec(const Settings& settings) {
  if (settings.given.contains("synthetic_dataset_use_feature_spec")) {
    return settings.synthetic_dataset_use_feature_spec;
  }
  return settings.dataset_path && !settings.given.contains("synthetic_dataset_cardinalities");
}

Blueprint::Blueprint(const Group& group, Settings flags, Console& console)
    : settings(std::move(flags)) {
  std::optional<std::string> path;
  agree(group, [&] {
    if (group.rank() == 0) path = path_to_restore(settings, console);
  });
  if (broadcast_text(group, path ? "restore" : "") == "restore") {
    restored = checkpoint.emplace(group, path.value_or("")).manifest();
    manifest = *restored;
  } else {
    manifest.seed = std::stoll(broadcast_text(group, std::to_string(std::random_device()())));
  }
  manifest.seed = settings.seed.value_or(manifest.seed);
  manifest.sharding = sharding_for(settings, restored);

  agree(group, [&] {
    dataset = std::make_unique<data::Dataset>(open_dataset(settings, manifest.seed));
    if (group.rank() == 0) {
      kept_preparation =
          settle_inputs({.spec = dataset->spec(),
                         .directory = data_directory(settings),
                         .model = path.value_or(""),
                         .is_saved = settings.training() && settings.save_checkpoint_path},
                        checkpoint ? checkpoint->files() : nullptr, manifest,
                        [&](const std::string& note) { console.note(note); });
    }
    design(console);
    set_optimizer_state(console);
    plan = make_plan(manifest.architecture.tables, static_cast<std::size_t>(group.size()),
                     plan_options(manifest.sharding));
  });
  share_inputs(group, manifest);
}

void Blueprint::design(Console& console) {
  const data::FeatureSpec& spec = dataset->spec();
  if (restored) {
    check_fit(manifest.architecture, spec);
    note_overridden(manifest.architecture, architecture_for(settings, spec), settings, console);
  }
  // A run that was tuned stays so when it resumes, though its widths are then decided.
  const bool chooses = leaves_choices(settings, restored && !restored->search);
  if (settings.training() && settings.dataset_type != "synthetic") {
    survey = std::make_unique<Survey>(survey_train_split(*dataset));
    if (chooses && survey->samples > 0 && survey->samples < kLargeData) {
      tuning = std::make_unique<Tuning>();
    }
  }
  if (!restored) {
    if (tuning) {
      std::optional<std::size_t> width;
      if (settings.given.contains("embedding_dim")) {
        width =
            table_widths(settings.embedding_dim, std::max<std::size_t>(1, spec.categorical.size()))
                .front();
      }
      choose_widths(settings, *survey, width, *tuning);
    }
    manifest.architecture = architecture_for(settings, spec);
    manifest.architecture.validate();
  }
  if (tuning) {
    if (survey->positives == 0 || survey->positives == survey->samples) {
      throw UsageError(
          fmt::format("all {} labels of the train split are {}, so there is nothing to learn",
                      survey->samples, survey->positives == 0 ? 0 : 1));
    }
    choose_training(settings, *survey, manifest.architecture, *tuning);
    const auto preparation = data::find_preparation(data_directory(settings).value_or(""));
    keeps_order = preparation && preparation->keeps_order;
  }
  set_position(chooses, console);
}

void Blueprint::set_position(bool chooses, Console& console) {
  // Another seed holds out other samples, so the losses could not be compared.
  if (!tuning || (restored && restored->seed != manifest.seed)) manifest.search.reset();
  if (!survey || settings.epochs == 0 || settings.max_steps == 0) return;
  const std::string earlier = std::exchange(manifest.train_data, survey->fingerprint);
  if (!restored || earlier == survey->fingerprint) return;
  const Position position = manifest.position;
  const bool used_up =
      std::cmp_greater_equal(position.epoch, settings.epochs) ||
      (settings.max_steps > 0 && std::cmp_greater_equal(position.step, settings.max_steps));
  const bool counts = settings.given.contains("epochs") || settings.given.contains("max_steps");
  // Whoever gives every flag may be counting on over several data sets, and a checkpoint that does
  // not name its data may be of this.
  if (earlier.empty() ? !tuning || counts : !chooses && !used_up) return;
  console.print(
      fmt::format("The checkpoint's {} steps were {}, so steps and epochs count from 0 again",
                  position.step, earlier.empty() ? "on unknown data" : "on other data"));
  manifest.position = {};
  manifest.search.reset();
}

void Blueprint::set_optimizer_state(Console& console) {
  const bool adam = settings.training() && settings.optimizer == "adam";
  if (restored && settings.training() && adam != restored->dense_moments) {
    console.note(adam ? "the checkpoint has no state for Adam, which starts afresh"
                      : "the checkpoint's state for Adam is not used by --optimizer sgd");
    manifest.adam_steps = 0;
  }
  for (const char* flag : {"beta1", "beta2"}) {
    if (!settings.training() || adam || !settings.given.contains(flag)) continue;
    console.note(fmt::format("--{} has no effect: the optimizer is not Adam", flag));
  }
  manifest.dense_moments = adam;
  manifest.table_moments = adam && settings.embedding_trainable;
}

}  // namespace roundel::recommender

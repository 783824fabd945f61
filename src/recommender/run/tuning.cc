#include "recommender/run/tuning.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>

#include "core/arithmetic.h"
#include "data/sampling.h"

namespace roundel::recommender {
namespace {

using Widths = std::vector<std::int64_t>;

/// From here on layers are wider, and an epoch is too long to wait for several.
constexpr std::size_t kMediumData = 2'000'000;
constexpr std::size_t kMaxSteps = std::size_t{1} << 60;
constexpr std::size_t kMaxEpochs = 2147483647;

/// Sets a flag that the user left alone, and records that.
template <typename T, typename Value>
void choose(const Settings& settings, Tuning& tuning, const char* flag, T& field,
            const Value& value) {
  if (settings.given.contains(flag)) return;
  field = static_cast<T>(value);
  if constexpr (std::is_same_v<T, Widths>) {
    std::vector<std::string> items;
    items.reserve(field.size());
    for (const std::int64_t width : field) items.push_back(std::to_string(width));
    tuning.chosen.push_back({flag, items});
  } else {
    tuning.chosen.push_back({flag, field});
  }
}

/// Between a fifth and a fiftieth, to hold 400 samples of the rarer label. Large data gives up
/// less.
std::size_t holdout_period(const Survey& survey) {
  if (survey.samples < 10) return 0;
  const std::size_t rarer = std::min(survey.positives, survey.samples - survey.positives);
  return std::max(std::clamp<std::size_t>(rarer / 400, 5, 50),
                  std::min(survey.samples / 100'000, rarer / 5000));
}

/// Grows as the square root of the data: 16 for 100 samples, 512 for 100,000, 8192 from 17 million.
std::size_t batch_size_for(std::size_t samples, bool adam) {
  const auto root = static_cast<std::size_t>(2 * std::sqrt(static_cast<double>(samples)));
  const std::size_t size = std::bit_floor(std::min({root, samples, std::size_t{8192}}));
  // Under SGD a rare id's step is its share of the batch.
  return adam ? size : std::min(size, std::max<std::size_t>(16, size / 16));
}

/// Adam moves every weight alike, so a wider layer's output moves further.
double adam_rate_for(const Architecture& architecture) {
  const std::size_t widest =
      std::ranges::max(architecture.layers(), {}, &LayerShape::inputs).inputs;
  if (widest <= 256) return 0.003;
  return widest < 1024 ? 0.001 : 0.0003;
}

// Most rows get a few updates in all. Momentum would count the first of them many times and the
// last hardly at all, and a small epsilon would keep only their signs. Without these, and without
// the correction of its bias, Adam takes Adagrad's steps until beta2 makes it forget:
// 0.07 g / (0.3 + sqrt(sum of g^2)) at the chosen rate, for the gradients g of single samples.
embedding::Update table_update(const Settings& s, const Architecture& architecture) {
  if (s.optimizer != "adam") return {.rate = 1};
  double factor = 0.07 / adam_rate_for(architecture);
  if (constexpr double kLongestStep = 0.3; factor * s.learning_rate > kLongestStep) {
    factor = kLongestStep / s.learning_rate;
  }
  const double scale = std::sqrt(1 - s.beta2);
  return {.optimizer = embedding::Optimizer::kAdam,
          .rate = static_cast<float>(factor * scale),
          .beta1 = s.given.contains("beta1") ? static_cast<float>(s.beta1) : 0,
          .beta2 = static_cast<float>(s.beta2),
          .epsilon = static_cast<float>(0.3 * scale / static_cast<double>(s.batch_size))};
}

// The schedule does not depend on --max_steps, so that a run which that cuts short can be resumed.
// It has no warm-up, and so suits any length.
void choose_schedule(Settings& s, std::size_t samples, std::size_t batches, Tuning& tuning) {
  const auto given = [&](const char* flag, std::int64_t value) {
    return s.given.contains(flag) ? std::min(static_cast<std::size_t>(value), kMaxSteps) : 0;
  };
  const std::size_t warmup = given("warmup_steps", s.warmup_steps);
  const std::size_t start = std::max(warmup, given("decay_start_step", s.decay_start_step));
  const std::size_t decay = given("decay_steps", s.decay_steps);
  // A handful of validation rows cannot tell when a tiny table has been learnt by heart.
  const std::size_t fewest_steps = std::min<std::size_t>(2000, 3 * samples);
  std::size_t epochs =
      std::max(std::clamp<std::size_t>(100'000'000 / samples, 3, 50), fewest_steps / batches);
  if (s.given.contains("decay_start_step") && s.given.contains("decay_steps")) {
    epochs = std::clamp<std::size_t>((start + decay) / batches, 1, epochs);
  } else {
    epochs = std::max(epochs, divide_up(2 * warmup, batches));
  }
  choose(s, tuning, "epochs", s.epochs, std::min(epochs, kMaxEpochs));

  const std::size_t steps = static_cast<std::size_t>(s.epochs) * batches;
  const std::size_t last_part = s.given.contains("decay_steps") ? decay : divide_up(steps, 5);
  choose(s, tuning, "warmup_steps", s.warmup_steps, 0);
  choose(s, tuning, "decay_start_step", s.decay_start_step,
         std::max(warmup, steps - std::min(steps, last_part)));
  const auto plateau = static_cast<std::size_t>(s.decay_start_step);
  choose(s, tuning, "decay_steps", s.decay_steps,
         std::max<std::size_t>(1, steps - std::min(steps, plateau)));
}

// From the second epoch on, a rare id's row holds the label of the very sample that looks it up,
// and the dense layers learn to trust it too far. The tables may still gain, so they end alone.
std::vector<Stage> stages_for(std::size_t samples, std::size_t held_out, std::size_t batches,
                              bool has_tables) {
  // Interactions between ids take some epochs to show in small data.
  const std::size_t epochs = std::clamp<std::size_t>(kMediumData / samples, 2, 10);
  const std::size_t first =
      std::max<std::size_t>(100, samples < kMediumData ? epochs * batches : batches / 2);
  const std::size_t later =
      std::max<std::size_t>(50, samples < kMediumData ? 3 * batches / 2 : batches / 4);
  // About the standard error of a difference in loss, lest the share's noise hide that harm.
  const double margin = has_tables ? 0.1 / std::sqrt(static_cast<double>(held_out)) : 0;
  std::vector<Stage> stages{{.patience = first, .margin = margin},
                            {.dense_rate = 0.1, .table_rate = 0.3, .patience = later}};
  if (has_tables) stages.push_back({.dense_rate = 0, .table_rate = 0.2, .patience = later});
  return stages;
}

}  // namespace

bool leaves_choices(const Settings& settings, bool has_widths) {
  const auto any = [&](std::initializer_list<const char*> flags) {
    return std::ranges::any_of(flags, [&](const char* f) { return settings.given.contains(f); });
  };
  const bool widths =
      has_widths || (any({"bottom_mlp_dims"}) && any({"top_mlp_dims"}) && any({"embedding_dim"}));
  return !(widths && any({"batch_size"}) && any({"learning_rate"}) &&
           any({"epochs", "max_steps"}) &&
           any({"warmup_steps", "decay_start_step", "decay_steps"}));
}

void choose_widths(Settings& settings, const Survey& survey, std::optional<std::size_t> table_width,
                   Tuning& tuning) {
  Settings& s = settings;
  const bool large = survey.samples >= kMediumData;
  auto width = static_cast<std::int64_t>(table_width.value_or(16));
  if (s.given.contains("bottom_mlp_dims") && !s.bottom_mlp_dims.empty())
    width = s.bottom_mlp_dims.back();
  choose(s, tuning, "embedding_dim", s.embedding_dim, std::to_string(width));
  choose(s, tuning, "bottom_mlp_dims", s.bottom_mlp_dims,
         large ? Widths{256, 64, width} : Widths{64, width});
  choose(s, tuning, "top_mlp_dims", s.top_mlp_dims, large ? Widths{256, 128, 1} : Widths{64, 1});
  if (s.interaction != "cross") return;
  choose(s, tuning, "num_cross_layers", s.num_cross_layers, 2);
  choose(s, tuning, "cross_layer_projection_dim", s.cross_layer_projection_dim, large ? 64 : 16);
}

void choose_training(Settings& settings, const Survey& survey, const Architecture& architecture,
                     Tuning& tuning) {
  Settings& s = settings;
  tuning.holdout_period = holdout_period(survey);
  const std::size_t held_out =
      data::Sampling{.period = tuning.holdout_period}.held_out(survey.samples);
  const std::size_t samples = survey.samples - held_out;

  // Nobody means so high a rate for Adam, and SGD would hardly move at a much lower one.
  const bool high_rate = s.given.contains("learning_rate") && s.learning_rate >= 0.1;
  choose(s, tuning, "optimizer", s.optimizer, high_rate ? "sgd" : "adam");
  const bool adam = s.optimizer == "adam";
  choose(s, tuning, "learning_rate", s.learning_rate, adam ? adam_rate_for(architecture) : 0.05);
  choose(s, tuning, "batch_size", s.batch_size, batch_size_for(samples, adam));
  const std::size_t batches =
      std::max<std::size_t>(1, samples / static_cast<std::size_t>(s.batch_size));
  choose_schedule(s, samples, batches, tuning);
  tuning.table_update = table_update(s, architecture);

  tuning.validations_per_epoch =
      std::clamp<std::size_t>(batches / 5, 1, samples < kMediumData ? 4 : 16);
  if (held_out > 0 && !s.given.contains("epochs")) {
    tuning.stages = stages_for(samples, held_out, batches,
                               s.embedding_trainable && !architecture.tables.empty());
  }
}

}  // namespace roundel::recommender

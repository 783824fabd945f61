#include "recommender/run/tuning.h"

#include <cstddef>
#include <set>
#include <string>

#include <gtest/gtest.h>

#include "recommender/model/schedule.h"

namespace roundel::recommender {
namespace {

Tuning tune(Settings& settings, std::size_t samples, std::size_t positives) {
  const Survey survey{.samples = samples, .positives = positives};
  Tuning tuning;
  choose_widths(settings, survey, std::nullopt, tuning);
  const Architecture architecture{
      .tables = {{.rows = 9, .width = std::stoul(settings.embedding_dim)}},
      .bottom = {settings.bottom_mlp_dims.begin(), settings.bottom_mlp_dims.end()},
      .top = {settings.top_mlp_dims.begin(), settings.top_mlp_dims.end()}};
  architecture.validate();
  choose_training(settings, survey, architecture, tuning);
  return tuning;
}

Schedule schedule_of(const Settings& s) {
  return {s.learning_rate, s.warmup_steps, s.decay_start_step, s.decay_steps};
}

TEST(Tuning, EverySizeAndEveryGivenFlagGetsAScheduleThatFitsTheRun) {
  for (const std::size_t samples : {2U, 9U, 50U, 1000U, 100'000U, 45'840'617U, 999'999'999U}) {
    for (const char* flag :
         {"seed", "epochs", "batch_size", "optimizer", "warmup_steps", "decay_steps"}) {
      SCOPED_TRACE(std::to_string(samples) + " samples and --" + flag);
      Settings s{.given = {flag}};
      const Tuning tuning = tune(s, samples, samples / 2);
      const std::size_t held_out = samples < 10 ? 0 : samples / tuning.holdout_period;
      EXPECT_LE(held_out, std::min<std::size_t>(samples / 5, 110'000));
      const std::size_t batches =
          std::max<std::size_t>(1, (samples - held_out) / static_cast<std::size_t>(s.batch_size));
      const std::size_t steps = batches * static_cast<std::size_t>(s.epochs);
      EXPECT_GT(schedule_of(s).rate(steps - 1), 0);
      EXPECT_EQ(schedule_of(s).rate(static_cast<std::size_t>(s.warmup_steps)), s.learning_rate);
      EXPECT_EQ(tuning.stages.empty(), held_out == 0 || s.given.contains("epochs"));
      for (const LogEntry& entry : tuning.chosen) EXPECT_NE(entry.key, flag);
    }
  }
}

TEST(Tuning, AGivenScheduleBoundsTheEpochs) {
  Settings s{.batch_size = 80,
             .decay_start_step = 30,
             .decay_steps = 25,
             .given = {"batch_size", "decay_start_step", "decay_steps"}};
  tune(s, 1000, 500);
  EXPECT_EQ(s.epochs, 5);
}

TEST(Tuning, TheRateAndTheOptimizerSuitEachOther) {
  Settings high{.learning_rate = 0.5, .given = {"learning_rate"}};
  Settings low{.learning_rate = 0.001, .given = {"learning_rate"}};
  Settings sgd{.given = {"optimizer"}};
  Settings plain;
  Settings wide{.given = {"top_mlp_dims"}};
  for (Settings* s : {&high, &low, &sgd, &plain, &wide}) tune(*s, 100'000, 30'000);
  EXPECT_EQ(high.optimizer, "sgd");
  EXPECT_EQ(low.optimizer, "adam");
  EXPECT_GT(sgd.learning_rate, 10 * plain.learning_rate);
  EXPECT_LT(wide.learning_rate, plain.learning_rate);
}

TEST(Tuning, RarePositivesGetALargerShare) {
  Settings s;
  EXPECT_EQ(tune(s, 100'000, 30'000).holdout_period, 50);
  EXPECT_EQ(tune(s, 100'000, 300).holdout_period, 5);
  EXPECT_EQ(tune(s, 100'000, 99'700).holdout_period, 5);
}

TEST(Schedule, KnowsBeforehandWhetherEveryRateIsZero) {
  for (std::int64_t code = 0; code < 64; ++code) {
    const Schedule schedule{1, code % 4, code / 4 % 4, code / 16};
    for (std::size_t first = 0; first < 8; ++first) {
      double sum = 0;
      for (std::size_t step = first; step < 9; ++step) {
        sum += schedule.rate(step);
        EXPECT_EQ(schedule.is_zero(first, step + 1), sum == 0) << code << " from " << first;
      }
    }
  }
}

}  // namespace
}  // namespace roundel::recommender

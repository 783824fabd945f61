#pragma once

// Chooses, from the size of the data, the settings that the user left alone. These are pure
// functions, so every rank and every resumed run comes to the same choice.

#include <cstddef>
#include <optional>
#include <vector>

#include "embedding/row_kernels.h"
#include "recommender/model/architecture.h"
#include "recommender/run/run_log.h"
#include "recommender/run/settings.h"
#include "recommender/run/survey.h"

namespace roundel::recommender {

/// A part of a run. It ends after `patience` steps without better weights, and the next goes on
/// from the best.
struct Stage {
  /// Factors on the schedule's rate.
  double dense_rate = 1;
  double table_rate = 1;
  std::size_t patience = 0;
  /// By how much the loss must fall, after the first epoch, for weights to count as better.
  double margin = 0;
};

/// How a run that chooses its own settings goes about training.
struct Tuning {
  /// The flags that were chosen, with their values.
  std::vector<LogEntry> chosen{};
  /// One in so many training samples is held out for validation; 0 if there are too few.
  std::size_t holdout_period = 0;
  /// The last follows the epoch's last step, where every sample has had as many turns.
  std::size_t validations_per_epoch = 1;
  /// Empty if the run goes through all its epochs.
  std::vector<Stage> stages{};
  /// At a learning rate of 1.
  embedding::Update table_update{};
};

/// Whether the user has left something to choose. A rate implies its optimizer, one flag of the
/// schedule stands for all three, and --max_steps for --epochs. `has_widths` says that a checkpoint
/// decides those.
bool leaves_choices(const Settings& settings, bool has_widths);

/// Sets the widths that were not given. `table_width` is that of the first table, if it was given.
void choose_widths(Settings& settings, const Survey& survey, std::optional<std::size_t> table_width,
                   Tuning& tuning);

/// Sets the rest, to suit the architecture too.
void choose_training(Settings& settings, const Survey& survey, const Architecture& architecture,
                     Tuning& tuning);

}  // namespace roundel::recommender

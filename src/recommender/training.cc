#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "recommender/checkpoint.h"
#include "recommender/job.h"
#include "recommender/schedule.h"
#include "recommender/session.h"
#include "recommender/step_timer.h"
#include "roundel/errors.h"

namespace roundel::recommender {

/// Moves the position to the start of a batch, and returns the number of steps that remain.
std::size_t Session::resume_position(std::size_t batches) {
  Position& position = manifest_.position;
  const std::size_t batch_size = train_feed_->batch_size();
  if (const std::size_t repeated = position.sample % batch_size; repeated > 0) {
    console_.note(
        fmt::format("the batch size has changed, so {} samples are seen again", repeated));
    position.sample -= repeated;
  }
  if (position.sample / batch_size >= batches) {
    position = {.step = position.step, .epoch = position.epoch + 1, .sample = 0};
  }
  const auto epochs = static_cast<std::size_t>(settings_.epochs);
  std::size_t steps = position.epoch < epochs
                          ? (epochs - position.epoch) * batches - position.sample / batch_size
                          : 0;
  if (settings_.max_steps >= 0) {
    const auto limit = static_cast<std::size_t>(settings_.max_steps);
    steps = std::min(steps, limit - std::min(limit, position.step));
  }
  if (steps == 0 && position.step > 0) {
    console_.note(fmt::format(
        "nothing is left to train: --epochs and --max_steps count from the start of the first run, "
        "and the checkpoint has done {} epochs and {} steps",
        position.epoch, position.step));
  }
  return steps;
}

embedding::Update Session::next_update(double rate) {
  if (manifest_.dense_moments) {
    const auto steps = static_cast<double>(++manifest_.adam_steps);
    rate *=
        std::sqrt(1 - std::pow(settings_.beta2, steps)) / (1 - std::pow(settings_.beta1, steps));
  }
  return {.optimizer = model_->options().optimizer,
          .rate = static_cast<float>(rate),
          .beta1 = static_cast<float>(settings_.beta1),
          .beta2 = static_cast<float>(settings_.beta2)};
}

void Session::save(const Input* last_input) {
  if (!settings_.save_checkpoint_path) return;
  // The last loss predates the last update, which may be the one that ruined the model.
  if (last_input != nullptr) require_finite(model_->predict(*last_input), "training");
  const std::string& directory = *settings_.save_checkpoint_path;
  const auto failure = [&](std::string_view cause) {
    return Error(fmt::format(
        "step {} was not saved: {}{}", manifest_.position.step, cause,
        holds_no_save(directory)
            ? ""
            : fmt::format("; the last checkpoint in {} is whole", data::quote_path(directory))));
  };
  agree(group_, [&] {
    if (!store_) return;
    if (const auto lack = lack_of_room(directory, 1)) throw failure(*lack);
  });
  if (!store_) return write_checkpoint({}, manifest_, *model_, blueprint_.kept_preparation);
  store_->replace([&](const std::filesystem::path& folder) {
    try {
      write_checkpoint(folder, manifest_, *model_, blueprint_.kept_preparation);
    } catch (const Error& error) {
      throw failure(error.what());
    }
  });
  console_.print(
      fmt::format("Saved step {} in {}", manifest_.position.step, data::quote_path(directory)));
}

std::vector<LogEntry> Session::train() {
  const std::size_t batch_size = train_feed_->batch_size();
  const std::size_t batches = train_feed_->samples() / batch_size;
  if (const std::size_t tail = train_feed_->samples() % batch_size; tail > 0) {
    console_.print(fmt::format("An epoch is {} batches, which leave out the last {} of {} samples",
                               batches, tail, train_feed_->samples()));
  }
  if (test_feed_->samples() == 0) console_.note("the test split is empty, so there is no AUC");
  const Schedule schedule{.base_rate = settings_.learning_rate,
                          .warmup_steps = settings_.warmup_steps,
                          .decay_start_step = settings_.decay_start_step,
                          .decay_steps = settings_.decay_steps};
  const auto save_period = static_cast<std::size_t>(settings_.checkpoint_freq);
  const auto evaluations = static_cast<std::size_t>(settings_.evals_per_epoch);
  const auto samples = static_cast<double>(batch_size);
  Position& position = manifest_.position;
  const std::size_t end = position.step + resume_position(batches);
  if (const std::size_t decayed = static_cast<std::size_t>(settings_.decay_start_step) +
                                  static_cast<std::size_t>(settings_.decay_steps);
      end > std::max(decayed, position.step) && schedule.rate(end - 1) == 0) {
    console_.note(
        fmt::format("the learning rate is 0 after step {} of {}, so the rest learn nothing; "
                    "raise --decay_start_step or --decay_steps",
                    decayed, end));
  }
  StepTimer timer(print_period());
  const Input* input = nullptr;

  while (position.step < end) {
    const std::size_t index = position.sample / batch_size;
    const double rate = schedule.rate(position.step);
    const Clock::time_point start = Clock::now();
    trace_.begin_step(position.step);
    input = &train_feed_->get(index);
    const double loss = model_->train(*input, next_update(rate)) / samples;
    timer.add(seconds_since(start));
    trace_.end_step();
    require_finite(loss, "training");

    ++position.step;
    position.epoch += (index + 1) / batches;
    position.sample = (index + 1) % batches * batch_size;
    if (position.step % print_period() == 0 || position.step == end) {
      const double seconds = timer.lap();
      console_.print(fmt::format(
          "step={}, throughput={:.4f}M, step_time={:.3f}, learning_rate={:.6g}, loss={:.6f}",
          position.step, samples / seconds / 1e6, seconds * 1e3, rate, loss));
    }
    console_.show_progress("train", position.step, end, timer.mean());
    if (position.step == end) break;
    if (save_period > 0 && position.step % save_period == 0) save(input);
    if (is_evaluation_point(index, batches, evaluations)) evaluate(test_feed_->batches(), false);
  }
  // Saved first, so that a damaged test split does not cost the model.
  save(input);
  const Evaluation result = evaluate(test_feed_->batches(), true);
  return {{"throughput", samples / timer.mean(), "{:.3e}"},
          {"mean_step_time_ms", timer.mean() * 1e3, "{:.3f}"},
          {"auc", result.auc, "{:.6f}"},
          {"validation_loss", result.loss, "{:.6f}"}};
}

}  // namespace roundel::recommender

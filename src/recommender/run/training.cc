#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/core.h>

#include "recommender/checkpoint/checkpoint.h"
#include "recommender/model/metrics.h"
#include "recommender/run/job.h"
#include "recommender/run/session.h"
#include "recommender/run/step_timer.h"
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
  if (stopping_ && stopping_->has_ended()) {
    console_.note(
        "nothing is left to train: the checkpoint has stopped improving on this data; give "
        "--epochs to go on");
    return 0;
  }
  if (manifest_.search && manifest_.search->last_step >= position.step + steps) steps = 0;
  if (steps == 0 && position.step > 0) {
    console_.note(fmt::format(
        "nothing is left to train: --epochs and --max_steps count from the start of the first run, "
        "and the checkpoint has done {} epochs and {} steps",
        position.epoch, position.step));
  }
  return steps;
}

std::array<embedding::Update, 2> Session::next_updates(double rate) {
  const Stage stage = stopping_ ? stopping_->stage() : Stage{};
  double correction = 1;
  if (manifest_.dense_moments) {
    const auto steps = static_cast<double>(++manifest_.adam_steps);
    correction =
        std::sqrt(1 - std::pow(settings_.beta2, steps)) / (1 - std::pow(settings_.beta1, steps));
  }
  const embedding::Update dense{.optimizer = model_->options().optimizer,
                                .rate = static_cast<float>(rate * correction * stage.dense_rate),
                                .beta1 = static_cast<float>(settings_.beta1),
                                .beta2 = static_cast<float>(settings_.beta2)};
  if (!blueprint_.tuning) return {dense, dense};
  embedding::Update sparse = blueprint_.tuning->table_update;
  sparse.rate *= static_cast<float>(rate * stage.table_rate);
  return {dense, sparse};
}

void Session::require_a_rate(const Schedule& schedule, std::size_t end) {
  const std::size_t first = manifest_.position.step;
  if (first == end) return;
  if (schedule.is_zero(first, end)) {
    const auto given = [&](const char* flag) { return settings_.given.contains(flag); };
    // Synthetic data under the default schedule is there to be timed.
    const bool timed = !blueprint_.survey && !given("learning_rate") && !given("warmup_steps") &&
                       !given("decay_start_step") && !given("decay_steps");
    // An unbroken run would have gone on from a save on its way.
    const auto period = static_cast<std::size_t>(settings_.checkpoint_freq);
    const bool interrupted = period > 0 && first % period == 0 && !schedule.is_zero(0, first);
    agree(group_, [&] {
      if (timed || interrupted) return;
      throw Error(
          fmt::format("the learning rate would be 0 in every step, so nothing could be learnt: {}",
                      schedule.why_zero(first)));
    });
  }
  if (const std::size_t decayed = schedule.end(); end > decayed && schedule.rate(end - 1) == 0) {
    console_.note(
        fmt::format("the learning rate is 0 after step {} of {}, so the rest learn nothing; "
                    "raise --decay_start_step or --decay_steps",
                    decayed, end));
  }
}

/// Also stops the run unless the loss is finite: the last that was seen predates the last update,
/// which may be the one that ruined the model.
bool Session::scores_vary(const Input* last_input) {
  constexpr std::size_t kProbes = 64;
  const std::size_t batches = train_feed_->samples() / train_feed_->batch_size();
  const std::size_t probes = std::min(batches, kProbes);
  // The highest score, and the lowest negated.
  std::array extremes{0.0f, -1.0f};
  const auto differs = [&](const Input& input) {
    require_finite(model_->predict(input), "training");
    // Synthetic labels are coin flips, for which one score is the right answer.
    if (!blueprint_.survey || train_feed_->samples() == 1) return true;
    for (const float logit : model_->logits()) {
      extremes = {std::max(extremes[0], sigmoid(logit)), std::max(extremes[1], -sigmoid(logit))};
    }
    group_.allreduce({view(extremes)}, {.name = "extremes", .op = ReduceOp::kMax});
    return extremes[0] + extremes[1] > 1e-6f * extremes[0];
  };
  if (last_input != nullptr && differs(*last_input)) return true;
  // One batch may hold one input many times, if the data is sorted.
  for (std::size_t probe = 0; probe < probes; ++probe) {
    if (differs(train_feed_->get(probe * batches / probes, manifest_.position.epoch))) return true;
  }
  return false;
}

void Session::save_midway(const Input* last_input) {
  if (!settings_.save_checkpoint_path) return;
  if (stopping_) stopping_->swap_with_best();
  if (scores_vary(last_input)) {
    save();
  } else {
    console_.note(fmt::format("step {} is not saved: it gives every sample the same score",
                              manifest_.position.step));
  }
  if (stopping_) stopping_->swap_with_best();
}

void Session::save() {
  if (!settings_.save_checkpoint_path) return;
  const std::string& directory = *settings_.save_checkpoint_path;
  const auto failure = [&](std::string_view cause) {
    return Error(fmt::format(
        "step {} was not saved: {}{}", manifest_.position.step, cause,
        holds_no_save(directory)
            ? ""
            : fmt::format("; the last checkpoint in {} is whole", quote_path(directory))));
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
      fmt::format("Saved step {} in {}", manifest_.position.step, quote_path(directory)));
}

void Session::describe_epoch(std::size_t batches) {
  const std::size_t batch_size = train_feed_->batch_size();
  if (const std::size_t tail = train_feed_->samples() % batch_size;
      tail > 0 && (!stopping_ || blueprint_.keeps_order)) {
    console_.print(fmt::format("An epoch is {} batches, which leave out the last {} of {} samples",
                               batches, tail, train_feed_->samples()));
  }
  if (test_feed_->samples() == 0) console_.note("the test split is empty, so there is no AUC");
}

double Session::await_steps(std::size_t left) {
  double loss = 0;
  for (; running_steps_ > left; --running_steps_) {
    loss = model_->take_loss();
    require_finite(loss, "training", running_steps_);
  }
  return loss;
}

Session::Verdict Session::watch(bool last) {
  validate();
  if (last || stopping_->has_ended()) return Verdict::kStop;
  if (!stopping_->begin_next_stage()) return Verdict::kGoOn;
  console_.print(fmt::format(
      "Back to step {}, to go on at {:g} times the rate in the dense layers and {:g} in the tables",
      manifest_.position.step, stopping_->stage().dense_rate, stopping_->stage().table_rate));
  return Verdict::kWentBack;
}

void Session::settle_weights(const Input* last_input) {
  const Position& position = manifest_.position;
  if (validation_feed_) {
    const std::size_t last = position.step;
    stopping_->swap_with_best();
    console_.print(
        fmt::format("Stopped after step {}, and kept the weights of step {}", last, position.step));
  }
  // A single step at a high rate is how gradients are read from a checkpoint.
  if (!scores_vary(last_input) && settings_.max_steps != 1) {
    console_.erase_bar();
    agree(group_, [&] {
      throw Error(
          fmt::format("the model gives every sample the same score after {} steps, so it has "
                      "learnt nothing and is not saved; "
                      "unless all samples have the same features, try a lower --learning_rate (it "
                      "is {}), or leave that to be chosen",
                      position.step, settings_.learning_rate));
    });
  }
}

std::vector<LogEntry> Session::train() {
  const std::size_t batch_size = train_feed_->batch_size();
  const std::size_t batches = train_feed_->samples() / batch_size;
  describe_epoch(batches);
  const Schedule schedule{.base_rate = settings_.learning_rate,
                          .warmup_steps = settings_.warmup_steps,
                          .decay_start_step = settings_.decay_start_step,
                          .decay_steps = settings_.decay_steps};
  const auto save_period = static_cast<std::size_t>(settings_.checkpoint_freq);
  // A tuned run follows its validation share instead.
  const bool evaluates = !stopping_ || settings_.given.contains("evals_per_epoch");
  const auto evaluations = static_cast<std::size_t>(evaluates ? settings_.evals_per_epoch : 0);
  const std::size_t validations = validation_feed_ ? blueprint_.tuning->validations_per_epoch : 0;
  const auto samples = static_cast<double>(batch_size);
  Position& position = manifest_.position;
  const std::size_t steps = resume_position(batches);
  const std::size_t end = position.step + steps;
  require_a_rate(schedule, end);
  StepTimer timer(print_period());
  const Input* input = nullptr;

  while (position.step < end) {
    const std::size_t index = position.sample / batch_size;
    const double rate = schedule.rate(position.step);
    const Clock::time_point start = Clock::now();
    trace_.begin_step(position.step);
    input = &train_feed_->get(index, position.epoch);
    const auto [dense, sparse] = next_updates(rate);
    model_->train(*input, dense, sparse);
    ++running_steps_;
    ++position.step;
    position.epoch += (index + 1) / batches;
    position.sample = (index + 1) % batches * batch_size;

    const bool last = position.step == end;
    const bool prints = last || position.step % print_period() == 0;
    const bool validates =
        validation_feed_ && (last || is_evaluation_point(index, batches, validations));
    const bool saves = !last && save_period > 0 && position.step % save_period == 0;
    const bool tests = !last && is_evaluation_point(index, batches, evaluations);
    const bool pauses = prints || validates || saves || tests;
    const double loss = await_steps(pauses ? 0 : model_->steps_ahead()) / samples;
    timer.add(seconds_since(start));
    trace_.end_step();
    if (prints) {
      const double seconds = timer.lap();
      console_.print(fmt::format(
          "step={}, throughput={:.4f}M, step_time={:.3f}, learning_rate={:.6g}, loss={:.6f}",
          position.step, samples / seconds / 1e6, seconds * 1e3, rate, loss));
    }
    console_.show_progress("train", position.step, end, timer.mean());
    const Verdict verdict = validates ? watch(last) : Verdict::kGoOn;
    if (verdict == Verdict::kStop) break;
    if (verdict == Verdict::kWentBack) continue;
    if (saves) save_midway(input);
    if (tests) evaluate(test_feed_->batches(), false);
  }
  if (steps > 0) settle_weights(input);
  // Saved first, so that a damaged test split does not cost the model.
  save();
  const Evaluation result = evaluate(test_feed_->batches(), true);
  return {{"throughput", samples / timer.mean(), "{:.3e}"},
          {"mean_step_time_ms", timer.mean() * 1e3, "{:.3f}"},
          {"auc", result.auc, "{:.6f}"},
          {"validation_loss", result.loss, "{:.6f}"}};
}

}  // namespace roundel::recommender

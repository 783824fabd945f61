#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <string>

#include <fmt/core.h>

#include "recommender/model/metrics.h"
#include "recommender/run/session.h"
#include "recommender/run/step_timer.h"

namespace roundel::recommender {
namespace {

constexpr std::size_t kInferenceBatches = 1000;
constexpr std::size_t kInferenceWarmUp = 10;

std::size_t limit_batches(std::size_t batches, std::int64_t max_steps) {
  return max_steps < 0 ? batches : std::min(batches, static_cast<std::size_t>(max_steps));
}

}  // namespace

void Session::write_predictions() {
  const Result all = group_.allgather({view(model_->logits())}, {.name = "logits"});
  if (!predictions_) return;
  std::string lines;
  for (const float logit : all.outputs.front().values<float>()) {
    fmt::format_to(std::back_inserter(lines), "{}\n", sigmoid(logit));
  }
  predictions_->write(lines);
}

Session::Evaluation Session::evaluate(std::size_t batches, bool last) {
  constexpr double kUndefined = std::numeric_limits<double>::quiet_NaN();
  if (batches == 0) return {.auc = kUndefined, .loss = kUndefined};
  Evaluation result;
  Auc auc(static_cast<std::size_t>(settings_.auc_thresholds));
  StepTimer timer(print_period());
  for (std::size_t index = 0; index < batches; ++index) {
    const Clock::time_point start = Clock::now();
    if (!settings_.training()) trace_.begin_step(index);
    const Input& input = test_feed_->get(index);
    result.loss += model_->predict(input);
    const double latency = seconds_since(start);
    trace_.end_step();
    require_finite(result.loss, "test");

    timer.add(latency);
    if (settings_.mode == "inference") result.latencies.emplace_back(latency, input.global_size);
    result.samples += input.global_size;
    auc.add(model_->logits(), input.samples.labels);
    if (last && settings_.predictions) write_predictions();
    if ((index + 1) % print_period() == 0) {
      const double seconds = timer.lap();
      console_.print(fmt::format(
          "validation_step={}, validation_throughput={:.4f}M, step_time={:.3f}", index + 1,
          static_cast<double>(test_feed_->batch_size()) / seconds / 1e6, seconds * 1e3));
    }
    console_.show_progress("test", index + 1, batches, timer.mean());
  }
  group_.allreduce({view(auc.counts())}, {.name = "auc", .op = ReduceOp::kSum});
  result.auc = auc.value();
  result.loss /= static_cast<double>(result.samples);
  if (last && predictions_) predictions_->commit();

  console_.print(fmt::format("Evaluated {} samples after step {}: AUC {:.6f}, loss {:.6f}",
                             result.samples, manifest_.position.step, result.auc, result.loss));
  if (last && std::isnan(result.auc)) console_.note("there is no AUC: all test labels are equal");
  return result;
}

void Session::validate() {
  Auc auc(static_cast<std::size_t>(settings_.auc_thresholds));
  double loss = 0;
  for (std::size_t index = 0; index < validation_feed_->batches(); ++index) {
    const Input& input = validation_feed_->get(index);
    loss += model_->predict(input);
    auc.add(model_->logits(), input.samples.labels);
  }
  require_finite(loss, "validation");
  loss /= static_cast<double>(validation_feed_->samples());
  group_.allreduce({view(auc.counts())}, {.name = "auc", .op = ReduceOp::kSum});
  const bool best = stopping_->record(loss);
  console_.print(fmt::format("Validated after step {}: loss {:.6f}, area under the curve {:.6f}{}",
                             manifest_.position.step, loss, auc.value(),
                             best ? " (best so far)" : ""));
}

std::vector<LogEntry> Session::test() {
  const Evaluation result =
      evaluate(limit_batches(test_feed_->batches(), settings_.max_steps), true);
  return {{"auc", result.auc, "{:.6f}"}, {"test_loss", result.loss, "{:.6f}"}};
}

std::vector<LogEntry> Session::measure_inference() {
  std::size_t batches = limit_batches(test_feed_->batches(), settings_.max_steps);
  if (settings_.max_steps < 0 && !settings_.predictions) {
    batches = std::min(batches, kInferenceBatches);
  }
  const Evaluation result = evaluate(batches, true);

  std::vector<double> latencies;
  double seconds = 0;
  double samples = 0;
  const std::size_t dropped = batches > kInferenceWarmUp ? kInferenceWarmUp : batches / 2;
  for (const auto& [latency, size] : std::span(result.latencies).subspan(dropped)) {
    latencies.push_back(latency);
    seconds += latency;
    samples += static_cast<double>(size);
  }
  std::ranges::sort(latencies);
  return {{"mean_inference_throughput", samples / seconds, "{:.3e}"},
          {"mean_inference_latency", seconds / static_cast<double>(latencies.size()), "{:.5f}"},
          {"p90_inference_latency", quantile(latencies, 0.90), "{:.5f}"},
          {"p95_inference_latency", quantile(latencies, 0.95), "{:.5f}"},
          {"p99_inference_latency", quantile(latencies, 0.99), "{:.5f}"},
          {"auc", result.auc, "{:.6f}"}};
}

}  // namespace roundel::recommender

#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "os/file.h"
#include "recommender/checkpoint/checkpoint_store.h"
#include "recommender/model/model.h"
#include "recommender/model/schedule.h"
#include "recommender/run/backend.h"
#include "recommender/run/blueprint.h"
#include "recommender/run/console.h"
#include "recommender/run/early_stopping.h"
#include "recommender/run/feed.h"
#include "recommender/run/footprint.h"
#include "recommender/run/run_log.h"
#include "recommender/run/settings.h"
#include "recommender/run/trace.h"
#include "roundel/runtime.h"

namespace roundel::recommender {

/// One run on one rank. Everything that can be refused is refused before the model is allocated.
class Session {
 public:
  /// `parameters` are the flags, for the log.
  Session(const Runtime& runtime, const Settings& settings, std::vector<LogEntry> parameters,
          Console& console);

  void run();

 private:
  struct Evaluation {
    double auc = 0;
    double loss = 0;
    std::size_t samples = 0;
    /// In seconds, with the samples of each batch.
    std::vector<std::pair<double, std::size_t>> latencies{};
  };

  enum class Verdict : std::uint8_t { kGoOn, kWentBack, kStop };

  // session.cc
  void open_feeds(std::size_t readers);
  void require_same_data(data::Split split, const Feed& feed);
  void announce_choices(std::vector<LogEntry>& parameters);
  /// What a tuned run holds of the samples that are being shuffled, and of the validation share.
  [[nodiscard]] std::size_t sampling_bytes() const;
  void open_outputs();
  void build_model(const Model::Options& options);
  void initialize_weights();
  void require_room_to_save(const std::filesystem::path& directory);
  void open_store(const std::filesystem::path& directory);
  /// Why so many more checkpoints would not fit, if so.
  [[nodiscard]] std::optional<std::string> lack_of_room(const std::filesystem::path& directory,
                                                        double saves) const;
  [[nodiscard]] Model::Options model_options(const Placement& placement, std::size_t threads);
  void require_finite(double loss, std::string_view what, std::size_t steps_ago = 0);

  // training.cc
  std::vector<LogEntry> train();
  [[nodiscard]] std::size_t resume_position(std::size_t batches);
  /// Of the dense layers, and of the tables.
  [[nodiscard]] std::array<embedding::Update, 2> next_updates(double rate);
  void require_a_rate(const Schedule& schedule, std::size_t end);
  [[nodiscard]] bool scores_vary(const Input* last_input);
  void describe_epoch(std::size_t batches);
  /// Waits until no more than `left` steps are running. Returns the last one's loss, if any ended.
  double await_steps(std::size_t left);
  /// Validates, and acts on the result.
  [[nodiscard]] Verdict watch(bool last);
  /// Takes the best weights, if the run has kept them, and stops it if they have learnt nothing.
  void settle_weights(const Input* last_input);
  void save();
  void save_midway(const Input* last_input);

  // evaluation.cc
  std::vector<LogEntry> test();
  std::vector<LogEntry> measure_inference();
  /// The last evaluation of a run writes the predictions.
  Evaluation evaluate(std::size_t batches, bool last);
  void write_predictions();
  /// Scores the validation share, and keeps the state if it is the best so far.
  void validate();
  [[nodiscard]] std::size_t print_period() const;

  const Group& group_;
  Console& console_;
  Blueprint blueprint_;
  const Settings& settings_;
  /// Kept up to date while training.
  Manifest manifest_;
  Trace trace_;
  Backend backend_;

  // Built in stages that the ranks agree on. The train split is opened only for training.
  std::unique_ptr<Feed> train_feed_;
  std::unique_ptr<Feed> test_feed_;
  std::unique_ptr<RunLog> log_;
  std::unique_ptr<Model> model_;
  /// Those that `manifest_` counts, but whose loss is not known yet.
  std::size_t running_steps_ = 0;

  // Only in a tuned run. The least data has no validation share.
  std::unique_ptr<Feed> validation_feed_;
  std::unique_ptr<EarlyStopping> stopping_;

  // On rank 0, if asked for.
  std::unique_ptr<CheckpointStore> store_;
  /// Whether the first save will replace none.
  bool adds_a_save_ = false;
  std::unique_ptr<AtomicFile> predictions_;
};

}  // namespace roundel::recommender

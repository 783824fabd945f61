#pragma once

// Keeps the state in which the validation loss was lowest: the weights, the optimizer's moments and
// the position. That state is all that a checkpoint holds. Training is deterministic, so a run that
// resumes from it takes the same steps again, and ends as an unbroken one does.

#include <cstddef>
#include <limits>
#include <vector>

#include "recommender/checkpoint/manifest.h"
#include "recommender/model/model.h"
#include "recommender/run/tuning.h"

namespace roundel::recommender {

class EarlyStopping {
 public:
  /// The `best_loss` of a search that has not validated yet.
  static constexpr double kNoLoss = std::numeric_limits<double>::max();

  /// For a model that `keeps_state`. Starts a search in `manifest` unless it has one; the caller
  /// keeps its position up to date.
  EarlyStopping(Model& model, Manifest& manifest, std::vector<Stage> stages);

  /// Takes note of the model's state as the run starts.
  void begin();
  /// Takes the validation loss of the present state. Returns whether that is the best so far.
  bool record(double loss);

  [[nodiscard]] Stage stage() const;
  /// Whether the last stage has run out of patience.
  [[nodiscard]] bool has_ended() const;
  /// If another has, goes back to the best state and on to the next stage. Returns whether it did.
  bool begin_next_stage();

  /// Puts the best state in place of the present one, in the model and in the manifest. A second
  /// call undoes that. Does nothing before the first validation.
  void swap_with_best();

 private:
  void keep();
  [[nodiscard]] bool out_of_patience() const;

  Model& model_;
  Manifest& manifest_;
  Search& search_;
  std::vector<Stage> stages_;
  Position position_;
  std::size_t adam_steps_ = 0;
};

}  // namespace roundel::recommender

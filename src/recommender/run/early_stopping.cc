#include "recommender/run/early_stopping.h"

#include <algorithm>
#include <utility>

namespace roundel::recommender {

EarlyStopping::EarlyStopping(Model& model, Manifest& manifest, std::vector<Stage> stages)
    : model_(model),
      manifest_(manifest),
      search_(manifest.search ? *manifest.search
                              : manifest.search.emplace(Search{.best_loss = kNoLoss})),
      stages_(std::move(stages)) {}

void EarlyStopping::begin() {
  if (search_.best_loss != kNoLoss) keep();
}

void EarlyStopping::keep() {
  model_.keep_state();
  position_ = manifest_.position;
  adam_steps_ = manifest_.adam_steps;
}

bool EarlyStopping::record(double loss) {
  search_.last_step = manifest_.position.step;
  const Position& now = manifest_.position;
  const bool repeats = now.epoch + (now.sample > 0 ? 1 : 0) > 1;
  if (loss + (repeats ? stage().margin : 0) >= search_.best_loss) return false;
  search_.best_loss = loss;
  keep();
  return true;
}

Stage EarlyStopping::stage() const {
  return stages_.empty() ? Stage{} : stages_[std::min(search_.stage, stages_.size() - 1)];
}

bool EarlyStopping::out_of_patience() const {
  return !stages_.empty() && search_.best_loss != kNoLoss &&
         search_.last_step >= position_.step + stage().patience;
}

bool EarlyStopping::has_ended() const {
  return out_of_patience() && search_.stage + 1 >= stages_.size();
}

bool EarlyStopping::begin_next_stage() {
  if (!out_of_patience() || has_ended()) return false;
  swap_with_best();
  keep();
  ++search_.stage;
  search_.last_step = position_.step;
  return true;
}

void EarlyStopping::swap_with_best() {
  if (search_.best_loss == kNoLoss || position_.step == manifest_.position.step) return;
  model_.swap_state();
  std::swap(position_, manifest_.position);
  std::swap(adam_steps_, manifest_.adam_steps);
}

}  // namespace roundel::recommender

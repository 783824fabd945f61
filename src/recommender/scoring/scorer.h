#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "recommender/checkpoint/checkpoint.h"
#include "recommender/model/model.h"
#include "recommender/run/backend.h"
#include "recommender/run/trace.h"
#include "recommender/scoring/options.h"
#include "recommender/scoring/table_input.h"
#include "roundel/group.h"

namespace roundel::recommender {

/// A checkpoint's model, sharded as in training, for rows that rank 0 alone has. All is collective.
class Scorer {
 public:
  /// `batch` is the most rows that one call will bring. `backend` must outlive this.
  Scorer(const Group& group, const Backend& backend, Checkpoint& checkpoint,
         const ScoringOptions& options, std::size_t threads, std::size_t batch);

  /// Overwrites `rows` with rank 0's, and returns their probabilities until the next call.
  std::span<const float> score(EncodedRows& rows);

 private:
  void lay_out(const EncodedRows& rows);

  Group group_;
  std::size_t numerical_features_;
  Trace trace_;
  std::unique_ptr<Model> model_;

  Input input_;
  /// By table. Only those that this rank looks up are filled.
  std::vector<std::vector<std::int32_t>> ids_;
  /// 0, 1, 2, ...: every bag has one id.
  std::vector<std::int32_t> offsets_;
  std::vector<float> no_labels_;
  std::vector<float> scores_;
};

}  // namespace roundel::recommender

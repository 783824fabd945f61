#pragma once

// `roundel predict` for a recommender. Rank 0 alone touches the files:
//
//   BlockReader's threads ─▶ ScoredTable::read ─▶ Scorer, on all ranks ─▶ ScoredTable::write

#include <filesystem>

#include "recommender/run/console.h"
#include "recommender/scoring/options.h"
#include "roundel/runtime.h"

namespace roundel::recommender {

/// Throws UsageError unless a recommender has been saved there, whatever its state.
void require_recommender(const std::filesystem::path& model);

/// Collective.
void score_table(const Runtime& runtime, const ScoringOptions& options, Console& console);

}  // namespace roundel::recommender

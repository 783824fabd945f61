#pragma once

#include <filesystem>
#include <optional>

#include "data/preparation.h"
#include "recommender/model/architecture.h"

namespace roundel::recommender {

inline constexpr const char* kUncheckedIds =
    "the checkpoint has no record of its data's preparation, so this data's ids are taken for the "
    "model's. They are only if it is the very data that trained the model, or was prepared with "
    "`--like` that data";

/// What a trained model's inputs mean: by the checkpoint's `own` preparation, or else by that of
/// the data which --dataset-path names. Throws UsageError if that cannot be what it was trained on.
std::optional<data::Preparation> preparation_for(
    const Architecture& architecture, const data::Preparation* own,
    const std::optional<std::filesystem::path>& dataset);

}  // namespace roundel::recommender

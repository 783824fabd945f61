#pragma once

#include <filesystem>

#include "data/preparation.h"

namespace roundel::cli {

inline constexpr const char* kLikeHelp =
    "A checkpoint or prepared data, whose ids, statistics, columns and classes the new data gets.";

/// What --like names: prepared data, a checkpoint directory, or one save in it. Refuses a path that
/// has no preparation, or one for other input.
data::Preparation load_like(const std::filesystem::path& path, data::Preparation::Input input);

}  // namespace roundel::cli

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "embedding/plan.h"

namespace roundel::recommender {

inline constexpr std::size_t kMaxLayerWidth = std::size_t{1} << 24;
inline constexpr std::size_t kMaxLayers = 1024;

enum class Interaction : std::uint8_t { kDot, kCross };

struct LayerShape {
  enum class Kind : std::uint8_t { kHidden, kLogit, kCrossDown, kCrossUp };

  /// Such as "bottom_0" or "cross_1_u".
  std::string name;
  Kind kind = Kind::kHidden;
  std::size_t inputs = 0;
  std::size_t outputs = 0;

  [[nodiscard]] bool has_bias() const { return kind != Kind::kCrossDown; }
};

/// All that decides the shapes of a model's weights.
struct Architecture {
  std::size_t numerical_features = 0;
  std::vector<embedding::TableShape> tables{};
  std::vector<std::size_t> bottom{};
  std::vector<std::size_t> top{};
  Interaction interaction = Interaction::kDot;
  /// Zero for the dot interaction.
  std::size_t cross_layers = 0;
  std::size_t projection = 0;

  /// Throws UsageError, in the words of the flags.
  void validate() const;

  /// The width of the bottom MLP's output and all embeddings, side by side.
  [[nodiscard]] std::size_t joined_width() const;
  /// The bottom MLP, then U and V of each cross layer, then the top MLP.
  [[nodiscard]] std::vector<LayerShape> layers() const;
};

}  // namespace roundel::recommender

#include "recommender/model/architecture.h"

#include <algorithm>
#include <string_view>

#include <fmt/core.h>

#include "core/arithmetic.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

void check_mlp(const std::vector<std::size_t>& widths, std::string_view flag) {
  if (widths.empty() || widths.size() > kMaxLayers) {
    throw UsageError(
        fmt::format("--{} must list 1 to {} widths, not {}", flag, kMaxLayers, widths.size()));
  }
}

}  // namespace

void Architecture::validate() const {
  check_mlp(bottom, "bottom_mlp_dims");
  check_mlp(top, "top_mlp_dims");
  if (top.back() != 1) {
    throw UsageError(fmt::format("--top_mlp_dims must end in 1, the logit, not in {}", top.back()));
  }
  if (cross_layers > kMaxLayers) {
    throw UsageError(fmt::format("--num_cross_layers must be at most {}", kMaxLayers));
  }
  for (std::size_t table = 0; interaction == Interaction::kDot && table < tables.size(); ++table) {
    if (tables[table].width != bottom.back()) {
      throw UsageError(fmt::format(
          "the dot interaction needs equal widths, but --bottom_mlp_dims ends in {} and "
          "--embedding_dim gives table {} a width of {}; --interaction cross takes any widths",
          bottom.back(), table, tables[table].width));
    }
  }
  for (const LayerShape& layer : layers()) {
    if (layer.outputs == 0 || std::max(layer.inputs, layer.outputs) > kMaxLayerWidth) {
      throw UsageError(fmt::format("layer {} would map {} values to {}; widths must be 1 to {}",
                                   layer.name, layer.inputs, layer.outputs, kMaxLayerWidth));
    }
  }
}

std::size_t Architecture::joined_width() const {
  std::size_t width = bottom.back();
  for (const embedding::TableShape table : tables) width += table.width;
  return width;
}

std::vector<LayerShape> Architecture::layers() const {
  using Kind = LayerShape::Kind;
  std::vector<LayerShape> list;
  // With no numerical feature the input is all padding, and the bottom MLP learns a constant.
  std::size_t width = round_up(std::max<std::size_t>(numerical_features, 1), 8);
  const auto add = [&](std::string name, Kind kind, std::size_t outputs) {
    list.push_back({.name = std::move(name), .kind = kind, .inputs = width, .outputs = outputs});
    width = outputs;
  };
  for (std::size_t i = 0; i < bottom.size(); ++i) {
    add(fmt::format("bottom_{}", i), Kind::kHidden, bottom[i]);
  }
  width = interaction == Interaction::kDot ? width + tables.size() * (tables.size() + 1) / 2
                                           : joined_width();
  for (std::size_t i = 0; i < cross_layers; ++i) {
    add(fmt::format("cross_{}_u", i), Kind::kCrossDown, projection);
    add(fmt::format("cross_{}_v", i), Kind::kCrossUp, joined_width());
  }
  width = round_up(width, 8);
  for (std::size_t i = 0; i < top.size(); ++i) {
    add(fmt::format("top_{}", i), i + 1 < top.size() ? Kind::kHidden : Kind::kLogit, top[i]);
  }
  return list;
}

}  // namespace roundel::recommender

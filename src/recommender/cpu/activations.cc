#include "recommender/cpu/activations.h"

namespace roundel::recommender {

Activations::Activations(const Architecture& architecture, std::size_t rows)
    : memory_(floats_needed(architecture, rows)) {
  lay_out(architecture, rows, memory_.data());
}

std::size_t Activations::floats_needed(const Architecture& architecture, std::size_t rows) {
  return Activations().lay_out(architecture, rows, nullptr);
}

std::size_t Activations::lay_out(const Architecture& architecture, std::size_t rows,
                                 float* memory) {
  std::size_t used = 0;
  const auto take = [&](std::size_t columns) {
    const Matrix matrix{.data = memory == nullptr ? nullptr : memory + used,
                        .rows = rows,
                        .columns = columns,
                        .stride = stride_for(columns)};
    used += rows * matrix.stride;
    return matrix;
  };
  using Kind = LayerShape::Kind;
  const std::vector<LayerShape> shapes = architecture.layers();
  const std::size_t first_top = shapes.size() - architecture.top.size();
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const LayerShape& shape = shapes[i];
    const bool follows = i != 0 && i != first_top && shape.kind != Kind::kCrossDown;
    Layer layer{.input = follows ? layers.back().output : take(shape.inputs),
                .output = take(shape.outputs),
                .output_gradient = {}};
    layer.output_gradient = shape.kind == Kind::kCrossUp ? layer.output : take(shape.outputs);
    layers.push_back(layer);
  }
  top_gradient = take(shapes[first_top].inputs);
  if (architecture.cross_layers > 0) factor_gradient = take(architecture.joined_width());
  return used;
}

}  // namespace roundel::recommender

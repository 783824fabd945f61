#include "recommender/model/initialization.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

namespace roundel::recommender {
namespace {

// Found by trial on the tables that docs/recommender.md describes.
constexpr float kBottomScale = 0.3f;
constexpr float kBottomLength = 0.6f;
constexpr float kDotSlope = 1.5f;
constexpr float kCrossScale = 36;
constexpr float kHiddenBias = 0.5f;

std::span<float> row_of(const Matrix& matrix, std::size_t row) {
  return {matrix.row(row), matrix.columns};
}

std::span<float> bias_of(const Matrix& kernel) { return row_of(Parameters::bias_of(kernel), 0); }

void scale(const Matrix& kernel, float factor) {
  for (float& weight : std::span(kernel.data, kernel.rows * kernel.stride)) weight *= factor;
}

/// The logit, if layer `first` gets zeros.
float logit_of_zeros(const Parameters& parameters, std::size_t first) {
  std::vector<float> values;
  for (std::size_t layer = first; layer < parameters.layers().size(); ++layer) {
    const Matrix kernel = parameters.kernel(layer);
    std::vector<float> sums(bias_of(kernel).begin(), bias_of(kernel).end());
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float input = std::max(values[i], 0.0f);
      for (std::size_t j = 0; j < sums.size(); ++j) sums[j] += input * kernel.row(i)[j];
    }
    values = std::move(sums);
  }
  return values.front();
}

/// What each output of layer `first` adds to the logit, if no ReLU after it is off.
std::vector<float> slopes_after(const Parameters& parameters, std::size_t first) {
  std::vector<float> slopes{1};
  for (std::size_t layer = parameters.layers().size() - 1; layer > first; --layer) {
    const Matrix kernel = parameters.kernel(layer);
    std::vector<float> earlier(kernel.rows);
    for (std::size_t i = 0; i < kernel.rows; ++i) {
      earlier[i] = std::inner_product(slopes.begin(), slopes.end(), kernel.row(i), 0.0f);
    }
    slopes = std::move(earlier);
  }
  return slopes;
}

/// Makes each dot product count towards the logit, the less the more there are.
void connect_dots(const Parameters& parameters, const Architecture& architecture,
                  std::size_t first_top) {
  const std::size_t tables = architecture.tables.size();
  const std::vector<float> slopes = slopes_after(parameters, first_top);
  const float norm =
      std::max(0.25f, std::inner_product(slopes.begin(), slopes.end(), slopes.begin(), 0.0f));
  const float gain = kDotSlope / std::sqrt(std::max(1.0f, static_cast<float>(tables) / 2)) / norm;
  for (std::size_t dot = 0; dot < tables * (tables + 1) / 2; ++dot) {
    const std::span<float> weights =
        row_of(parameters.kernel(first_top), architecture.bottom.back() + dot);
    for (std::size_t j = 0; j < weights.size(); ++j) weights[j] += gain * slopes[j];
  }
}

}  // namespace

void start_nearly_linear(const Parameters& parameters, const Architecture& architecture,
                         float log_odds) {
  const std::size_t first_cross = architecture.bottom.size();
  const std::size_t first_top = first_cross + 2 * architecture.cross_layers;
  const std::size_t last = parameters.layers().size() - 1;

  // An id counts by itself through its product with this output, which is to be steady and alive.
  const Matrix bottom = parameters.kernel(first_cross - 1);
  scale(bottom, kBottomScale);
  if (architecture.interaction == Interaction::kDot) {
    for (float& bias : bias_of(bottom))
      bias += kBottomLength / std::sqrt(static_cast<float>(bottom.columns));
    connect_dots(parameters, architecture, first_top);
  }
  // From a deviation of 0.05, under which products of two embeddings would not count.
  for (std::size_t layer = first_cross; layer < first_top; ++layer) {
    const Matrix kernel = parameters.kernel(layer);
    scale(kernel, kCrossScale / std::sqrt(static_cast<float>(kernel.rows)));
  }
  for (std::size_t layer = first_top; layer < last; ++layer) {
    for (float& bias : bias_of(parameters.kernel(layer))) bias += kHiddenBias;
  }
  bias_of(parameters.kernel(last)).front() += log_odds - logit_of_zeros(parameters, first_top);
}

}  // namespace roundel::recommender

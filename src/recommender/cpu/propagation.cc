// One stripe's way through the dense layers and back.

#include <algorithm>
#include <cmath>

#include "recommender/cpu/dense_layers.h"
#include "recommender/model/metrics.h"

namespace roundel::recommender {

void DenseLayers::forward(const Samples& samples, const Stripe& stripe, Worker& worker) {
  const std::size_t features = architecture_.numerical_features;
  const Matrix input = stripe.of(activations_.layers.front().input);
  for (std::size_t i = 0; i < stripe.count; ++i) {
    std::ranges::copy(samples.numerical.subspan((stripe.sample + i) * features, features),
                      input.row(i));
  }
  forward_layers(0, first_cross_, stripe, worker);
  if (worker.dot) {
    forward_dot(stripe, *worker.dot);
  } else {
    forward_cross(stripe, worker);
  }
  forward_layers(first_top_, activations_.layers.size(), stripe, worker);

  const Matrix output = stripe.of(activations_.layers.back().output);
  for (std::size_t i = 0; i < stripe.count; ++i) {
    const std::size_t sample = stripe.sample + i;
    logits_[sample] = *output.row(i);
    losses_[sample] = log_loss(logits_[sample], samples.labels[sample]);
  }
}

void DenseLayers::forward_layers(std::size_t first, std::size_t end, const Stripe& stripe,
                                 Worker& worker) {
  for (std::size_t i = first; i < end; ++i) {
    const LayerShape& shape = parameters_.layers()[i];
    const Activations::Layer& layer = activations_.layers[i];
    worker.multiplier->forward(
        stripe.of(layer.input), prepared_[i].data(), stripe.of(layer.output),
        {.bias = shape.has_bias() ? Parameters::bias_of(parameters_.kernel(i)).data : nullptr,
         .relu = shape.kind == LayerShape::Kind::kHidden});
  }
}

void DenseLayers::load_vectors(const Stripe& stripe, std::size_t i, float* row) const {
  const Matrix& bottom = activations_.layers[first_cross_ - 1].output;
  std::copy_n(bottom.row(stripe.row + i), bottom.columns, row);
  router_.read(stripe.sample + i, starts_, row);
}

void DenseLayers::forward_dot(const Stripe& stripe, const DotInteraction& dot) {
  const Matrix output = stripe.of(activations_.layers[first_top_].input);
  const Matrix& vectors = dot.vectors();
  for (std::size_t i = 0; i < stripe.count; ++i) {
    load_vectors(stripe, i, vectors.data);
    dot.forward(std::copy_n(vectors.data, vectors.columns, output.row(i)));
  }
}

// x_{l+1} = x_0 * y_l + x_l, where y_l = x_l U V + b. Each x is the input of the layer after it.
void DenseLayers::forward_cross(const Stripe& stripe, Worker& worker) {
  const std::size_t width = architecture_.joined_width();
  const Matrix first = stripe.of(activations_.layers[first_cross_].input);
  for (std::size_t i = 0; i < stripe.count; ++i) load_vectors(stripe, i, first.row(i));
  for (std::size_t down = first_cross_; down < first_top_; down += 2) {
    forward_layers(down, down + 2, stripe, worker);
    for (std::size_t i = 0; i < stripe.count; ++i) {
      const float* x0 = first.row(i);
      const float* x = activations_.layers[down].input.row(stripe.row + i);
      const float* y = activations_.layers[down + 1].output.row(stripe.row + i);
      float* next = activations_.layers[down + 2].input.row(stripe.row + i);
      for (std::size_t k = 0; k < width; ++k) next[k] = x0[k] * y[k] + x[k];
    }
  }
}

void DenseLayers::backward(const Samples& samples, float weight, const Stripe& stripe,
                           Worker& worker) {
  const Matrix gradient = stripe.of(activations_.layers.back().output_gradient);
  for (std::size_t i = 0; i < stripe.count; ++i) {
    const std::size_t sample = stripe.sample + i;
    *gradient.row(i) = weight * (sigmoid(logits_[sample]) - samples.labels[sample]);
  }
  backward_mlp(first_top_, activations_.layers.size(), stripe, worker);
  worker.multiplier->backward(stripe.of(activations_.layers[first_top_].output_gradient),
                              prepared_[first_top_].data(), stripe.of(activations_.top_gradient),
                              {});
  if (worker.dot) {
    backward_dot(stripe, *worker.dot);
  } else {
    backward_cross(stripe, worker);
  }
  backward_mlp(0, first_cross_, stripe, worker);
}

/// Stops at the output of layer `first`.
void DenseLayers::backward_mlp(std::size_t first, std::size_t end, const Stripe& stripe,
                               Worker& worker) {
  for (std::size_t i = end - 1; i > first; --i) {
    const Activations::Layer& before = activations_.layers[i - 1];
    worker.multiplier->backward(stripe.of(activations_.layers[i].output_gradient),
                                prepared_[i].data(), stripe.of(before.output_gradient),
                                {.gate = stripe.of(before.output).data});
  }
}

void DenseLayers::store_gradients(const Stripe& stripe, std::size_t i, const float* row) const {
  const Activations::Layer& bottom = activations_.layers[first_cross_ - 1];
  const float* output = bottom.output.row(stripe.row + i);
  float* gradient = bottom.output_gradient.row(stripe.row + i);
  for (std::size_t k = 0; k < bottom.output.columns; ++k) {
    const float value = row[k];
    gradient[k] = output[k] == 0 ? 0 : value;
  }
  router_.write(stripe.sample + i, starts_, row);
}

void DenseLayers::backward_dot(const Stripe& stripe, const DotInteraction& dot) {
  const Matrix& vectors = dot.vectors();
  for (std::size_t i = 0; i < stripe.count; ++i) {
    const float* from_top = activations_.top_gradient.row(stripe.row + i);
    load_vectors(stripe, i, vectors.data);
    float* gradients = dot.backward(from_top + vectors.columns).data;
    for (std::size_t k = 0; k < vectors.columns; ++k) gradients[k] += from_top[k];
    store_gradients(stripe, i, gradients);
  }
}

void DenseLayers::backward_cross(const Stripe& stripe, Worker& worker) {
  const std::size_t width = architecture_.joined_width();
  const Matrix first = stripe.of(activations_.layers[first_cross_].input);
  const Matrix flowing = stripe.of(activations_.top_gradient).column_range(0, width);
  const Matrix& factor = activations_.factor_gradient;
  for (std::size_t end = first_top_; end > first_cross_; end -= 2) {
    const Activations::Layer& up = activations_.layers[end - 1];
    const Activations::Layer& down = activations_.layers[end - 2];
    for (std::size_t i = 0; i < stripe.count; ++i) {
      const float* x0 = first.row(i);
      const float* gradient = flowing.row(i);
      float* y = up.output.row(stripe.row + i);
      float* sum = factor.row(stripe.row + i);
      if (end == first_top_) std::fill_n(sum, width, 0.0f);
      for (std::size_t k = 0; k < width; ++k) sum[k] += gradient[k] * y[k];
      for (std::size_t k = 0; k < width; ++k) y[k] = gradient[k] * x0[k];
    }
    worker.multiplier->backward(stripe.of(up.output_gradient), prepared_[end - 1].data(),
                                stripe.of(down.output_gradient), {});
    worker.multiplier->backward(stripe.of(down.output_gradient), prepared_[end - 2].data(), flowing,
                                {.accumulate = true});
  }
  for (std::size_t i = 0; i < stripe.count; ++i) {
    float* gradient = flowing.row(i);
    if (first_cross_ != first_top_) {
      const float* sum = factor.row(stripe.row + i);
      for (std::size_t k = 0; k < width; ++k) gradient[k] += sum[k];
    }
    store_gradients(stripe, i, gradient);
  }
}

}  // namespace roundel::recommender

#pragma once

// What the dense layers do besides their matrix products.

#include "recommender/cuda/kernels/values.h"
#include "recommender/model/loss.h"

namespace roundel::recommender::kernels {

template <typename T>
struct CopyCell : Copy {
  ROUNDEL_KERNEL void operator()(std::size_t row, std::size_t column) const {
    store(load<1>(cell<float>(from, row, column)), cell<T>(to, row, column));
  }
};

template <typename Queue>
void run(const Queue& queue, const Copy& copy) {
  for_each_cell_as<CopyCell>(copy.to.element, queue, copy.rows, copy.columns, copy);
}

struct SwapCell : Swap {
  ROUNDEL_KERNEL void operator()(std::size_t index, std::size_t /*column*/) const {
    const float value = at(first + index);
    at(first + index) = at(second + index);
    at(second + index) = value;
  }
};

template <typename Queue>
void run(const Queue& queue, const Swap& swap) {
  for_each_cell(queue, swap.count, 1, SwapCell{swap});
}

template <typename T>
struct GatherStrip : Gather {
  ROUNDEL_KERNEL void operator()(std::size_t row, std::size_t strip) const {
    using Sources = Packed<std::int32_t, kLanes>;
    const Sources wanted = at(reinterpret_cast<const Sources*>(sources) + strip);
    Floats<kLanes> values{};
    for (std::size_t i = 0; i < kLanes; ++i) {
      if (wanted.values[i] >= 0) values[i] = widen(at(cell<T>(from, row, wanted.values[i])));
    }
    store(values, cell<T>(to, row, strip * kLanes));
  }
};

template <typename Queue>
void run(const Queue& queue, const Gather& gather) {
  for_each_cell_as<GatherStrip>(gather.to.element, queue, gather.rows, gather.columns / kLanes,
                                gather);
}

struct SumChunkOfRows : SumRows {
  ROUNDEL_KERNEL void operator()(std::size_t index, std::size_t column) const {
    const std::size_t end = std::min((index + 1) * chunk, rows);
    float sum = 0;
    for (std::size_t row = index * chunk; row < end; ++row) {
      sum += at(from + row * columns + column);
    }
    at(to + index * columns + column) = sum;
  }
};

template <typename Queue>
void run(const Queue& queue, const SumRows& sum) {
  for_each_cell(queue, divide_up(sum.rows, sum.chunk), sum.columns, SumChunkOfRows{sum});
}

template <typename T>
struct LossOfSample : Loss {
  ROUNDEL_KERNEL void operator()(std::size_t row, std::size_t /*column*/) const {
    const float logit = at(cell<float>(products, row, 0)) + at(bias);
    const float label = at(labels + row);
    at(logits + row) = logit;
    at(losses + row) = log_loss(logit, label);
    at(cell<T>(gradient, row, 0)) = narrow<T>(weight * (sigmoid(logit) - label));
  }
};

template <typename Queue>
void run(const Queue& queue, const Loss& loss) {
  for_each_cell_as<LossOfSample>(loss.gradient.element, queue, loss.rows, 1, loss);
}

template <typename T>
struct GateChunk : Gate {
  ROUNDEL_KERNEL void operator()(std::size_t chunk, std::size_t strip) const {
    const std::size_t column = strip * kLanes;
    const std::size_t end = std::min((chunk + 1) * kSamplesOfThread, rows);
    Floats<kLanes> sum{};
    for (std::size_t row = chunk * kSamplesOfThread; row < end; ++row) {
      Floats<kLanes> values = load<kLanes>(cell<T>(from, row, column));
      if (addend.data != nullptr) add(values, load<kLanes>(cell<T>(addend, row, column)));
      const Floats<kLanes> open =
          gate.data != nullptr ? load<kLanes>(cell<T>(gate, row, column)) : values;
      for (std::size_t i = 0; i < kLanes; ++i) {
        if (open[i] == 0 || column + i >= outputs) values[i] = 0;
      }
      store(values, cell<T>(to, row, column));
      add(sum, values);
    }
    store(sum, sums + chunk * columns + column);
  }
};

template <typename Queue>
void run(const Queue& queue, const Gate& gate) {
  for_each_cell_as<GateChunk>(gate.to.element, queue, divide_up(gate.rows, kSamplesOfThread),
                              gate.columns / kLanes, gate);
}

template <typename T>
struct CrossStrip : CrossForward {
  ROUNDEL_KERNEL void operator()(std::size_t row, std::size_t strip) const {
    const std::size_t column = strip * kLanes;
    const Floats<kLanes> left = load<kLanes>(cell<T>(first, row, column));
    const Floats<kLanes> right = load<kLanes>(cell<T>(y, row, column));
    Floats<kLanes> values = load<kLanes>(cell<T>(x, row, column));
    for (std::size_t i = 0; i < kLanes; ++i) values[i] += left[i] * right[i];
    store(values, cell<T>(next, row, column));
  }
};

template <typename Queue>
void run(const Queue& queue, const CrossForward& cross) {
  for_each_cell_as<CrossStrip>(cross.next.element, queue, cross.rows, cross.columns / kLanes,
                               cross);
}

template <typename T>
struct CrossChunk : CrossBackward {
  ROUNDEL_KERNEL void operator()(std::size_t chunk, std::size_t strip) const {
    const std::size_t column = strip * kLanes;
    const std::size_t end = std::min((chunk + 1) * kSamplesOfThread, rows);
    Floats<kLanes> sum{};
    for (std::size_t row = chunk * kSamplesOfThread; row < end; ++row) {
      const Floats<kLanes> gradient = load<kLanes>(cell<T>(flowing, row, column));
      const Floats<kLanes> left = load<kLanes>(cell<T>(first, row, column));
      Floats<kLanes> right = load<kLanes>(cell<T>(y, row, column));
      Floats<kLanes> received{};
      if (!is_last_layer) received = load<kLanes>(cell<T>(factor, row, column));
      for (std::size_t i = 0; i < kLanes; ++i) {
        received[i] += gradient[i] * right[i];
        right[i] = gradient[i] * left[i];
      }
      if (is_first_layer) add(received, gradient);
      store(received,
            is_first_layer ? cell<T>(flowing, row, column) : cell<T>(factor, row, column));
      store(right, cell<T>(y, row, column));
      add(sum, right);
    }
    store(sum, sums + chunk * columns + column);
  }
};

template <typename Queue>
void run(const Queue& queue, const CrossBackward& cross) {
  for_each_cell_as<CrossChunk>(cross.y.element, queue, divide_up(cross.rows, kSamplesOfThread),
                               cross.columns / kLanes, cross);
}

struct UpdateStrip : UpdateDense {
  ROUNDEL_KERNEL void operator()(std::size_t strip, std::size_t /*column*/) const {
    const std::size_t first = strip * kLanes;
    const auto values = descend(weights + first, count, load<kLanes>(gradients + first), update);
    if (rounded != nullptr) store(values, static_cast<Bfloat16*>(rounded) + first);
  }
};

template <typename Queue>
void run(const Queue& queue, const UpdateDense& update) {
  for_each_cell(queue, update.count / kLanes, 1, UpdateStrip{update});
}

}  // namespace roundel::recommender::kernels

#pragma once

// What the kernels are made of. They are plain loop bodies that Thrust runs, with no shared memory
// and no atomics, so nvcc builds them for GPUs and the tests build the same source for the host.
//
// Each kernel is a function `run(queue, arguments)`. `queue.for_each(count, body)` calls
// `body(index)` for each index, in any order or all at once.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#endif

#include "core/arithmetic.h"
#include "recommender/cuda/kernels/arguments.h"
#include "recommender/model/portable.h"

namespace roundel::recommender::kernels {

/// Every access to memory goes through this, so that a build for the host can map and check it.
#ifdef __CUDACC__
template <typename T>
ROUNDEL_KERNEL T& at(T* address) {
  return *address;
}
#else
template <typename T>
T& at(T* address);
#endif

struct Bfloat16 {
  std::uint16_t bits;
};

ROUNDEL_KERNEL inline float widen(float value) { return value; }

ROUNDEL_KERNEL inline float widen(Bfloat16 value) {
  const std::uint32_t bits = std::uint32_t{value.bits} << 16;
  float wide = 0;
  std::memcpy(&wide, &bits, sizeof(wide));
  return wide;
}

/// To the nearest, and to even on a tie.
template <typename T>
ROUNDEL_KERNEL T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
#ifdef __CUDA_ARCH__
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
    std::uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof(bits));
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return {0x7FFF};
    return {static_cast<std::uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)};
#endif
  }
}

template <std::size_t N>
using Floats = std::array<float, N>;

/// Aligned, so that a GPU moves it in one or two instructions.
template <typename T, std::size_t N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed {
  std::array<T, N> values;
};

template <std::size_t N, typename T>
ROUNDEL_KERNEL Floats<N> load(const T* address) {
  const Packed<T, N> packed = at(reinterpret_cast<const Packed<T, N>*>(address));
  Floats<N> values;
  for (std::size_t i = 0; i < N; ++i) values[i] = widen(packed.values[i]);
  return values;
}

template <std::size_t N, typename T>
ROUNDEL_KERNEL void store(const Floats<N>& values, T* address) {
  Packed<T, N> packed;
  for (std::size_t i = 0; i < N; ++i) packed.values[i] = narrow<T>(values[i]);
  at(reinterpret_cast<Packed<T, N>*>(address)) = packed;
}

template <std::size_t N>
ROUNDEL_KERNEL void add(Floats<N>& sum, const Floats<N>& values) {
  for (std::size_t i = 0; i < N; ++i) sum[i] += values[i];
}

template <typename T>
ROUNDEL_KERNEL T* cell(const Matrix& matrix, std::size_t row, std::size_t column) {
  return static_cast<T*>(matrix.data) + row * matrix.stride + column;
}

/// Returns the new weights. Their further planes each lie `plane_stride` floats on.
template <std::size_t N>
ROUNDEL_KERNEL Floats<N> descend(float* weights, std::size_t plane_stride, Floats<N> direction,
                                 const embedding::Update& update) {
  Floats<N> values = load<N>(weights);
  if (update.optimizer == embedding::Optimizer::kAdam) {
    Floats<N> mean = load<N>(weights + plane_stride);
    Floats<N> square = load<N>(weights + 2 * plane_stride);
    for (std::size_t i = 0; i < N; ++i) {
      mean[i] = update.beta1 * mean[i] + (1 - update.beta1) * direction[i];
      square[i] = update.beta2 * square[i] + (1 - update.beta2) * (direction[i] * direction[i]);
      direction[i] = mean[i] / (std::sqrt(square[i]) + update.epsilon);
    }
    store(mean, weights + plane_stride);
    store(square, weights + 2 * plane_stride);
  }
  for (std::size_t i = 0; i < N; ++i) values[i] -= update.rate * direction[i];
  store(values, weights);
  return values;
}

template <typename Body>
struct EachCell {
  ROUNDEL_KERNEL void operator()(std::uint32_t index) const {
    body(first_row + index / columns, index % columns);
  }

  Body body;
  std::size_t first_row;
  std::uint32_t columns;
};

/// Calls `body(row, column)`. Neighbouring threads get neighbouring columns.
template <typename Queue, typename Body>
void for_each_cell(const Queue& queue, std::size_t rows, std::size_t columns, const Body& body) {
  if (columns == 0) return;
  // A GPU divides 32-bit numbers several times as fast.
  const std::size_t step = divide_up(std::size_t{1} << 30, columns);
  for (std::size_t first = 0; first < rows; first += step) {
    queue.for_each(static_cast<std::uint32_t>(std::min(step, rows - first) * columns),
                   EachCell<Body>{body, first, static_cast<std::uint32_t>(columns)});
  }
}

/// Runs the form of a kernel for an element.
template <template <typename> class Body, typename Queue, typename Arguments>
void for_each_cell_as(Element element, const Queue& queue, std::size_t rows, std::size_t columns,
                      const Arguments& arguments) {
  if (element == Element::kFloat32) {
    for_each_cell(queue, rows, columns, Body<float>{arguments});
  } else {
    for_each_cell(queue, rows, columns, Body<Bfloat16>{arguments});
  }
}

/// Runs the form of a kernel for an element and a number of lanes.
template <template <typename, std::size_t> class Body, typename Queue, typename... Arguments>
void for_each_strip(Element element, std::size_t lanes, const Queue& queue, std::size_t rows,
                    std::size_t strips, const Arguments&... arguments) {
  const auto run_as = [&](auto type) {
    if (lanes == kLanes) {
      for_each_cell(queue, rows, strips, Body<decltype(type), kLanes>{arguments...});
    } else {
      for_each_cell(queue, rows, strips, Body<decltype(type), 1>{arguments...});
    }
  };
  element == Element::kFloat32 ? run_as(float{}) : run_as(Bfloat16{});
}

}  // namespace roundel::recommender::kernels

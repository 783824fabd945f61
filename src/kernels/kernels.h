#pragma once

// Element-wise work on raw memory. No pointer need be aligned. Results depend on the values alone:
// not on the instruction set, the thread's floating-point mode, or how a tensor is cut into calls.

#include <cstddef>
#include <span>

#include "roundel/dtype.h"
#include "roundel/request.h"

namespace roundel::kernels {

using Sources = std::span<const std::byte* const>;
using Destinations = std::span<std::byte* const>;

struct Reduction {
  /// Any but Adasum. Average divides by the number of sources.
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1.0;
  double postscale = 1.0;
};

/// Writes postscale * op(prescale * sources), folded in order, to every destination. A destination
/// may be one of the sources. 16-bit floats are accumulated in float32 and rounded once.
void reduce(const Reduction& reduction, DType dtype, Sources sources, Destinations destinations,
            std::size_t count);

/// Reduces as `reduce` does, by Sum or Average, and updates the weights in `destinations[0]` with
/// the result. The other destinations get them too. Their state starts at element `first` of the
/// step's.
void reduce_and_step(OptimizerStep step, std::size_t first, Reduction reduction, DType dtype,
                     Sources sources, Destinations destinations, std::size_t count);

/// Converts between two different floating types, through float32, rounding to nearest even.
void convert(DType from, const std::byte* source, DType to, std::byte* destination,
             std::size_t count, double scale = 1.0);

/// Copies some pages to memory that is not in the cache. Going around the cache is faster when the
/// destination would not fit in it anyway.
void copy_out(const std::byte* source, std::byte* destination, std::size_t bytes,
              bool around_cache);

/// Copies `block` to `output` and refills it from `input`, in one pass, so that the wait for the
/// block from another core's cache overlaps the wait for the input from memory.
void relay(const std::byte* input, std::byte* block, std::byte* output, std::size_t bytes,
           bool around_cache);

/// Adds the dot product of sources i and j to `gram[i * sources.size() + j]`, for j <= i.
void accumulate_gram(DType dtype, Sources sources, std::size_t count, std::span<double> gram);

/// Writes the sum of weights[i] * sources[i], accumulated in float64.
void weighted_sum(DType dtype, Sources sources, std::span<const double> weights,
                  std::byte* destination, std::size_t count);

}  // namespace roundel::kernels

#pragma once

// The collectives in one thread, an element at a time. Nothing here calls the engine or its
// kernels.

#include <cstddef>
#include <random>
#include <vector>

#include "roundel/request.h"

namespace roundel::test {

/// Holds every value of every dtype exactly.
using Number = long double;
using Numbers = std::vector<Number>;
using Bytes = std::vector<std::byte>;

/// The nearest value of a floating type, ties to even; or an integer wrapped into its type's range.
Number represent(DType dtype, Number value);

/// The values must be representable.
Bytes encode(DType dtype, const Numbers& values);
Numbers decode(DType dtype, const void* data, std::size_t count);

Numbers random_values(DType dtype, std::size_t count, std::mt19937& random);

/// What an allreduce with the request's options makes of one input from each member. It is exact,
/// except for Adasum.
/// `hosts` labels each member's host; floats are rounded once on each, and again in the end.
Numbers reduce_serially(const Request& request, DType dtype, const std::vector<Numbers>& inputs,
                        const std::vector<int>& hosts = {});

/// The type in which the request sends `dtype`.
DType wire_type(const Request& request, DType dtype);

/// The distance from 1 to the next value of a floating type.
Number epsilon(DType dtype);

}  // namespace roundel::test

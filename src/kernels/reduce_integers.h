#pragma once

#include "kernels/kernels.h"

namespace roundel::kernels {

/// `reduce` for integers and bool.
///
/// Sums and products wrap round. Each scaling is done in float64, truncated toward zero and
/// saturated. An average is summed without overflow, and without scaling it is exact up to that
/// truncation. For bool, Sum and Max are "any", Product and Min are "all".
void reduce_integers(const Reduction& reduction, DType dtype, Sources sources,
                     Destinations destinations, std::size_t count);

}  // namespace roundel::kernels

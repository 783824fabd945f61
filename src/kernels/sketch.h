#pragma once

#include <cstddef>
#include <span>

#include "roundel/dtype.h"
#include "roundel/replicas.h"

namespace roundel::kernels {

/// Writes the sketch of one block of `count` floating values; see roundel/replicas.h.
void sketch(DType dtype, const std::byte* source, std::size_t count,
            std::span<const float> coefficients, std::span<float, kSketchValues> result);

}  // namespace roundel::kernels

#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "roundel/group.h"

namespace roundel::embedding {

std::size_t total_of(const Splits& splits);

/// Alltoall of one flat tensor, into memory that `allocate` provides given the element count.
void alltoall_flat(const Group& group, std::string name, const void* data, DType dtype,
                   const Splits& splits, const std::function<void*(std::size_t)>& allocate);

}  // namespace roundel::embedding

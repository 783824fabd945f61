#pragma once

#include "bindings/python/library.h"

namespace roundel::python {

/// NumPy arrays, in such a way that one build serves every version of NumPy.
/// Unless the operation is in place, it also takes anything that NumPy can make an array of.
Library* load_numpy();

}  // namespace roundel::python

#pragma once

#include "bindings/python/library.h"

namespace roundel::python {

/// PyTorch tensors through their Python attributes, so that one build serves every version.
/// Only the common case, a row-major tensor in host memory, is handled in C++. The rest is left to
/// `staging`, the module roundel.torch.staging.
Library* load_torch(nanobind::handle staging);

}  // namespace roundel::python

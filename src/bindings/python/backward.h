#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds `PassDetector`, whose hooks PyTorch runs for every parameter in every backward pass. Unlike
/// Python functions, they cost next to nothing, and torch.compile does not try to compile them.
/// Also adds `are_same_objects`, with which each step looks for new parameters.
void bind_backward(nanobind::module_& module);

}  // namespace roundel::python

#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds `StepRule`, `count_step` and `optimizer_step`.
void bind_step(nanobind::module_& module);

}  // namespace roundel::python

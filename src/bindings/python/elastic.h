#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds `StateStore`, which keeps the commits of elastic training.
void bind_elastic(nanobind::module_& module);

}  // namespace roundel::python

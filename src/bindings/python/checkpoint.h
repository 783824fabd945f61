#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds `Checkpoint`, through which a recommender is exported.
void bind_checkpoint(nanobind::module_& module);

}  // namespace roundel::python
